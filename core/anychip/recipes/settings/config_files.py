"""Reads a config file in YAML, JSON or TOML, and those that it extends."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import TypeVar

import yaml

from anychip.errors import SettingError
from anychip.recipes.decoding import find_encoding, open_text
from anychip.recipes.settings.values import Given, Unquoted, spelt

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

SUFFIXES = (".yaml", ".yml", ".json", ".toml")
MOST_BYTES = 2**17
MOST_LEVELS = 16
MOST_VALUES = 10_000
MOST_FILES = 32

#: Settings that may name a file or folder.
PATHS = (
    *("train_file", "eval_file", "dataset", "model", "base_model", "model_config", "tokenizer", "chat_template"),
    *("deepspeed", "fsdp_config", "accelerator_config"),
)
_SHORT_NAMES = {
    "lr": "learning_rate",
    "epochs": "num_train_epochs",
    "optimizer": "optim",
    "schedule": "lr_scheduler_type",
    "model_name_or_path": "model",
}

T = TypeVar("T")
#: The settings from one file, from an earlier run or from the flags.
Layer = dict[str, Given]


def setting_name(key: str) -> str:
    """Return the name of the setting that a key or flag stands for."""
    return _SHORT_NAMES.get(spelt(key), spelt(key))


def read_config(path: Path) -> list[Layer]:
    """Read the settings of a file and of those that it extends, the weakest first."""
    return list(_layers(path.expanduser(), (), count(1)))


def _layers(path: Path, heirs: tuple[Path, ...], files: Iterator[int]) -> Iterator[Layer]:
    if path.exists() and any(path.samefile(heir) for heir in heirs):
        loop = " extends ".join(map(str, (*heirs, path)))
        raise SettingError(f"The config files form a loop: {loop}. Remove one `extends`.")
    if next(files) > MOST_FILES:
        raise SettingError(f"{heirs[0]} draws on more than {MOST_FILES} config files. Merge some of them.")
    if not path.is_file():
        named = f", which {heirs[-1]} extends" if heirs else ""
        raise SettingError(f"There is no config file {path}{named}. Check the path.")
    layer = _read(path)
    extends = layer.pop("extends", Given(None, ""))
    for parent in extends.value if isinstance(extends.value, list) else filter(None, [extends.value]):
        if not isinstance(parent, str):
            raise SettingError(f"extends in {extends.source} is {parent!r}. Give a file's path, or a list of them.")
        yield from _layers(_beside(path, parent) or path.parent / parent, (*heirs, path), files)
    for name in layer.keys() & PATHS:
        layer[name] = with_paths(layer[name], partial(_beside, path))
    yield layer


def with_paths(given: Given, find: Callable[[str], Path | None]) -> Given:
    """Replace a setting's name, or each in its list, by the path that is found for it."""

    def found(value: object) -> object:
        return str(path) if isinstance(value, str) and (path := find(value)) else value

    return given.with_value(list(map(found, given.value)) if isinstance(given.value, list) else found(given.value))


def _beside(config: Path, name: str) -> Path | None:
    try:
        paths = [config.parent / Path(spelling).expanduser() for spelling in (name, name.replace("\\", "/"))]
        return next((path for path in paths if name and path.exists()), None)
    except (OSError, RuntimeError):  # Not a path at all.
        return None


def _read(path: Path) -> Layer:
    if path.suffix.lower() not in SUFFIXES:
        raise SettingError(f"Cannot tell the format of {path} from its name. Use one of: {', '.join(SUFFIXES)}.")
    if path.stat().st_size > MOST_BYTES:
        raise SettingError(f"{path} is over {MOST_BYTES // 1024} KiB, the limit for a config file. Is it data?")
    with open_text(path, find_encoding(path)) as file:
        text = file.read().lstrip("\ufeff").rstrip("\x1a")
    lines: dict[str, int] = {}
    try:
        tree = _parse(path, text, lines)
    except RecursionError:  # A YAML alias may hold itself.
        raise _too_deep(path) from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise SettingError(f"{path}, line {line}, is not valid YAML: {error.problem}. Correct it.") from error
    except json.JSONDecodeError as error:
        raise SettingError(f"{path}, line {error.lineno}, is not valid JSON: {error.msg}. Correct it.") from error
    except SettingError:
        raise
    except (ValueError, yaml.YAMLError) as error:
        raise SettingError(f"{path} cannot be read: {str(error).splitlines()[0]}. Correct it.") from error
    if not isinstance(tree, dict):
        raise SettingError(f"{path} holds no settings by name. Write each as in `learning_rate: 5e-5`.")
    if "format_version" in tree:
        raise SettingError(f"{path} is the record of a run. Repeat it with --from-run {path}.")
    _check_depth(path, tree, 1)
    places = {key: f"{path}, line {lines[key]}" if key in lines else str(path) for key in tree}
    pairs = [(setting_name(key), Given(value, places[key])) for key, value in tree.items() if key != "$schema"]
    return _each_once(pairs, str(path))


def _parse(path: Path, text: str, lines: dict[str, int]) -> object:
    if path.suffix.lower() == ".toml":
        # The parser takes quadratic time over the parts of one key.
        if re.search(rf"^[ \t\[]*(?:[\w\"' -]+\.){{{4 * MOST_LEVELS}}}", text, re.MULTILINE):
            raise _too_deep(path)
        return tomllib.loads(text)
    if path.suffix.lower() == ".json":
        return json.loads(text, object_pairs_hook=lambda pairs: _each_once(pairs, str(path)))
    if (root := yaml.compose(text, yaml.SafeLoader)) is None:
        return {}
    if isinstance(root, yaml.MappingNode):
        lines.update({str(key.value): key.start_mark.line + 1 for key, _ in root.value})
    return _from_yaml(path, root, count(1))


def _from_yaml(path: Path, node: yaml.Node, values: Iterator[int]) -> object:
    """Build data whose scalars stay text, and count its values.

    PyYAML's own loaders would make `no` false and `007` a number, and let aliases multiply without end.
    """
    where = f"{path}, line {node.start_mark.line + 1},"
    if next(values) > MOST_VALUES:
        raise SettingError(f"{path} holds more than {MOST_VALUES:,} values, the limit for a config file. Trim it.")
    if not re.fullmatch(r"tag:yaml\.org,2002:\w+", node.tag):
        raise SettingError(f"{where} has the tag {node.tag}, which is not read. Give a plain value.")
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value if node.style else Unquoted(node.value)
    if isinstance(node, yaml.SequenceNode):
        return [_from_yaml(path, item, values) for item in node.value]
    found: dict[str, object] = {}
    for key, value in node.value:
        if (name := str(key.value)) in found:
            raise SettingError(f"{path}, line {key.start_mark.line + 1}, sets {name!r} a second time. Keep one.")
        found[name] = _from_yaml(path, value, values)
    merged = found.pop("<<", [])
    for other in merged if isinstance(merged, list) else [merged]:
        if not isinstance(other, dict):
            raise SettingError(f"{where} merges {other!r} with `<<`. Give a mapping.")
        found = {**other, **found}
    return found


def _each_once(pairs: Iterable[tuple[str, T]], where: str) -> dict[str, T]:
    found: dict[str, T] = {}
    for key, value in pairs:
        if key in found:
            raise SettingError(f"{where} sets {key!r} a second time. Keep one.")
        found[key] = value
    return found


def _check_depth(path: Path, value: object, level: int) -> None:
    if isinstance(value, dict | list):
        if level > MOST_LEVELS:
            raise _too_deep(path)
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(path, item, level + 1)


def _too_deep(path: Path) -> SettingError:
    return SettingError(
        f"{path} is nested more than {MOST_LEVELS} levels deep, the limit for a config file. Flatten it."
    )
