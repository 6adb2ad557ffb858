"""Sorts the words of `anychip train` into config files and flags, without importing torch."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from anychip.errors import SettingError, warn
from anychip.recipes.settings.config_files import MOST_BYTES, SUFFIXES, setting_name
from anychip.recipes.settings.precedence import SettingSources
from anychip.recipes.settings.values import Given, SettingSpec, Unquoted

_FLAG = re.compile(r"--?[A-Za-z][\w-]*(=.*)?", re.DOTALL)
_ONE_TEXT = SettingSpec(frozenset({str}))


def parse(words: list[str], known: Mapping[str, SettingSpec]) -> SettingSources:
    """Sort the words. A flag that is not `known` is kept, to be refused by name later."""
    sources, remaining = SettingSources(), list(words)
    while remaining:
        word = remaining.pop(0)
        if not _FLAG.fullmatch(word):
            if not _is_config(word):
                raise SettingError(
                    f"{word!r} is neither a flag nor a config file ({', '.join(SUFFIXES)}). See `anychip train --help`."
                )
            sources.configs.append(word)
            continue
        flag, equals, attached = word.partition("=")
        flag = f"--{flag.lstrip('-')}"
        name = setting_name(flag[2:])
        if name not in known and name.startswith("no_") and bool in known.get(name[3:], _ONE_TEXT).kinds and not equals:
            sources.flags[name[3:]] = Given(False, flag, is_flag=True)
            continue
        setting = _ONE_TEXT if name in ("from_run", "config") else known.get(name)
        values = [attached] if equals else _take_values(remaining, setting, known)
        if not values and setting is not None and bool not in setting.kinds:
            raise SettingError(f"{flag} needs a value. See `anychip train --help`.")
        if name == "config":
            sources.configs += values
        elif name == "from_run":
            sources.from_run = values[0]
        else:
            if name == "train_file" and name in sources.flags and any(values):
                warn(f"Only the last {flag} counts. To train on several files, name them all after one {flag}.")
            sources.flags[name] = Given(_value(values, setting), flag, is_flag=True)
    return sources


def _is_config(word: str) -> bool:
    return word.lower().endswith(SUFFIXES)


def _is_json_data(word: str, known: Mapping[str, SettingSpec]) -> bool:
    """Tell a .json file of examples from one of settings, which is a small object with a setting among its keys."""
    try:
        if not word.lower().endswith(".json") or (path := Path(word).expanduser()).stat().st_size > MOST_BYTES:
            return word.lower().endswith(".json")
        contents = json.loads(path.read_bytes())
    except json.JSONDecodeError as error:
        return error.msg == "Extra data"  # JSON Lines.
    except (OSError, ValueError, RecursionError):
        return False
    keys = map(setting_name, contents) if isinstance(contents, dict) else ()
    return contents != {} and {*known, "extends"}.isdisjoint(keys)


def _take_values(remaining: list[str], setting: SettingSpec | None, known: Mapping[str, SettingSpec]) -> list[str]:
    values: list[str] = []
    while remaining and not _FLAG.fullmatch(remaining[0]):
        if values and setting is not None and list not in setting.kinds:
            break
        # In `--dry-run run.yaml`, the file is not the switch's value.
        is_data = setting is known.get("train_file") and _is_json_data(remaining[0], known)
        if _is_config(remaining[0]) and not is_data and (values or (setting is not None and bool in setting.kinds)):
            break
        values.append(remaining.pop(0))
    return values


def _value(values: list[str], setting: SettingSpec | None) -> object:
    if len(values) != 1:
        return values or True
    takes_text = setting is None or bool(setting.kinds & {str, list})
    return None if not values[0] or (values[0].lower() in ("none", "null") and not takes_text) else Unquoted(values[0])
