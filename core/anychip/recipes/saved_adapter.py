"""Finds the adapter that a name stands for, and reads what it says of its base model."""

import dataclasses
import json
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers.utils.peft_utils import find_adapter_config_file

from anychip.checkpoints.files import load
from anychip.checkpoints.history import history
from anychip.errors import SettingError
from anychip.recipes.remedies import loading

#: The subfolder in which a run leaves its adapter.
ADAPTER = "adapter"
#: What PEFT puts before the name that a weight has in the base model.
PREFIX = "base_model.model."

_CONFIG, _BASE_SETTINGS = "adapter_config.json", "anychip_base.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_CLASSIFIER = re.compile(r".*\.(classifier|score|classifier\.out_proj)\.weight")


@dataclass(frozen=True)
class BaseSettings:
    """How `anychip train` loaded an adapter's base model, which PEFT's own files do not say."""

    config_overrides: dict[str, Any] = field(default_factory=dict)
    #: A classifier's classes, in the order of its outputs.
    labels: list[str] | None = None
    problem_type: str | None = None
    dtype: str | None = None
    #: 4 or 8, if the base model was quantised.
    bits: int | None = None

    def write(self, folder: Path) -> None:
        stored = {"format_version": 1, **dataclasses.asdict(self)}
        (folder / _BASE_SETTINGS).write_text(json.dumps(stored, indent=2) + "\n", encoding="utf-8")


@dataclass(frozen=True)
class SavedAdapter:
    folder: Path
    #: The base model's name or folder.
    base: str
    revision: str | None
    #: PEFT's configuration, as it is stored.
    config: dict[str, Any]
    #: `None` for an adapter that `anychip train` did not write.
    base_settings: BaseSettings | None

    @property
    def has_tokenizer(self) -> bool:
        return (self.folder / "tokenizer_config.json").exists()

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each saved weight, by its name in the base model."""
        file = next((self.folder / name for name in _WEIGHTS if (self.folder / name).exists()), None)
        if file is None:
            raise SettingError(f"The adapter {self.folder} has no {_WEIGHTS[0]}. Copy all of its files.")
        return {name.removeprefix(PREFIX): tuple(weight.shape) for name, weight in load(file, mmap=True).items()}

    @property
    def labels(self) -> list[str] | None:
        """A classifier's classes. Where their names were not saved, they get transformers' numbered ones."""
        if self.base_settings is not None or self.config.get("task_type") not in ("SEQ_CLS", "TOKEN_CLS"):
            return self.base_settings.labels if self.base_settings else None
        count = next((shape[0] for name, shape in self.shapes.items() if _CLASSIFIER.fullmatch(f".{name}")), 0)
        return [f"LABEL_{number}" for number in range(count)] or None


def find_adapter(name: str, revision: str | None = None, base: str | None = None) -> SavedAdapter | None:
    """Read the adapter in a folder, a checkpoint or on the Hub. Return `None` for an ordinary model."""
    with loading(f"the model {name!r}", "Give a name on the Hugging Face Hub, or a folder with a saved model."):
        if (folder := _adapter_folder(name, revision)) is None:
            return None
    with loading(f"the adapter {name!r}", "Copy all of its files."):
        config = dict(json.loads((folder / _CONFIG).read_bytes()))
        base_settings = _read_base_settings(folder / _BASE_SETTINGS)
    if base:
        return SavedAdapter(folder, base, None, config, base_settings)
    named = config.get("base_model_name_or_path")
    if not named or (not Path(named).exists() and _is_no_hub_name(named)):
        lack = f"was trained on {named}, which is not there" if named else "does not name its base model"
        raise SettingError(f"The adapter {name} {lack}. Give that model's folder or name as --base-model.")
    return SavedAdapter(folder, named, config.get("revision"), config, base_settings)


def _adapter_folder(name: str, revision: str | None) -> Path | None:
    if not (path := Path(name)).exists():
        if _is_no_hub_name(name):
            raise FileNotFoundError("there is no such folder")
        if find_adapter_config_file(name, revision=revision) is None:
            return None
        return Path(snapshot_download(name, revision=revision, ignore_patterns=["*/*", "*.gguf", "*.pt", "model*"]))
    if any(path.glob("model*.safetensors")) or any(path.glob("pytorch_model*.bin")):
        return None
    found = next((folder for folder in (path, path / ADAPTER) if (folder / _CONFIG).exists()), None)
    if found is None and path.is_dir() and not (path / "config.json").exists() and (saved := history(path)):
        raise SettingError(
            f"The run in {name} has saved no final model. Give a checkpoint, such as {saved[-1].folder}."
        )
    return found


def _is_no_hub_name(name: str) -> bool:
    return Path(name).is_absolute() or name.startswith(".")


def _read_base_settings(file: Path) -> BaseSettings | None:
    if not file.exists():
        return None
    stored = json.loads(file.read_bytes())
    if stored["format_version"] > 1:
        raise SettingError(f"{file} has format version {stored['format_version']}, which is too new. Upgrade anychip.")
    return BaseSettings(**{name: stored[name] for name in BaseSettings.__dataclass_fields__ if name in stored})
