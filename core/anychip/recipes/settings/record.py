"""The record that each run leaves in its folder. Later releases must read its format: see docs/command-line.md."""

import dataclasses
import json
import platform
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from anychip.errors import SettingError, describe
from anychip.recipes.settings.job import DTYPE_KEYS
from anychip.recipes.settings.values import Given

FILE_NAME = "anychip_run.json"
FORMAT_VERSION = 1
#: The source of a setting that the command worked out from others, and works out again.
DERIVED = "derived"

_MOST_BYTES = 2**24
_LIBRARIES = (
    "anychip",
    "torch",
    "transformers",
    "tokenizers",
    "accelerate",
    "datasets",
    "peft",
    "bitsandbytes",
    "numpy",
)
_SECRET_WORD = r"(?:token|password|passwd|pwd|secret|credentials?|(?:api|access|secret|private)_?key)"
# These say where one run went and what it was allowed, and not what it computed.
_NOT_REPEATED = (
    *("output_dir", "overwrite_output_dir", "resume_from_checkpoint", "logging_dir", "run_name", "local_rank"),
    *("dry_run", "cache_dir", "ignore_cache", "trust_remote_code", "push_to_hub", "hub_model_id", "profile_steps"),
)


@dataclass
class Record:
    """What a run was given and what it found, which is enough to repeat it."""

    status: str = "running"
    settings: dict[str, object] = field(default_factory=dict)
    #: Where each setting came from that is not at its default.
    sources: dict[str, str] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    layout: dict[str, str | int] = field(default_factory=dict)
    data: dict[str, dict[str, str | int]] = field(default_factory=dict)
    #: What took another value when the run was resumed, so that no repeat from the start can follow it.
    changed_on_resume: list[str] = field(default_factory=list)
    plan: Mapping[str, object] = field(default_factory=dict)
    mlflow_run_id: str = ""
    #: What the run wrote in its folder, checkpoints aside.
    files: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **without_secrets(dataclasses.asdict(self))}

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        partial = folder / f".{FILE_NAME}.partial"
        try:
            partial.write_text(json.dumps(self.to_dict(), indent=2, default=str) + "\n", encoding="utf-8")
            partial.replace(folder / FILE_NAME)
        except OSError:
            partial.unlink(missing_ok=True)
            if not (folder / FILE_NAME).exists():
                raise
            # On a full disk, the record without its spaces still fits where the earlier one is.
            with (folder / FILE_NAME).open("r+", encoding="utf-8") as file:
                json.dump(self.to_dict(), file, separators=(",", ":"), default=str)
                file.truncate()

    def layer(self, source: str) -> dict[str, Given]:
        """Return the settings that repeat the run."""
        return {
            name: Given(
                value, source, is_inherited=True, was_default=name in self.settings and name not in self.sources
            )
            for name, value in {**self._as_before_settings_existed(), **self.settings}.items()
            if name not in _NOT_REPEATED and self.sources.get(name) != DERIVED
        }

    def _as_before_settings_existed(self) -> dict[str, object]:
        """Releases without these settings loaded fp32 whatever the configuration said, and read no tools."""
        configs = [self.settings.get(name) for name in ("config_overrides", "model_config")]
        names_a_type = any(key in config for config in configs if isinstance(config, dict) for key in DTYPE_KEYS)
        return {
            **({"dtype": "fp32"} if names_a_type else {}),
            **({"tools": False} if self.settings.get("messages_column") else {}),
        }


def read_record(path: Path) -> Record:
    """Read a record from a run's folder, or from the file itself."""
    file = path / FILE_NAME if path.is_dir() else path
    if not file.is_file():
        raise SettingError(f"There is no {FILE_NAME} at {path}. Give a run's folder, that file, or an MLflow run id.")
    try:
        if file.stat().st_size > _MOST_BYTES:
            raise ValueError("it is too large")
        return parse_record(json.loads(file.read_bytes()), str(file))
    except SettingError:
        raise
    except (OSError, ValueError, RecursionError) as error:
        raise _unreadable(str(file), describe(error)) from error


def parse_record(stored: object, where: str) -> Record:
    if not isinstance(stored, dict) or not isinstance(stored.get("format_version"), int) or "settings" not in stored:
        raise _unreadable(where, "it has no format_version and settings")
    if stored["format_version"] > FORMAT_VERSION:
        raise SettingError(
            f"{where} has format version {stored['format_version']}, and this anychip reads up to {FORMAT_VERSION}. "
            "Upgrade anychip."
        )
    known = {name: stored.get(name, empty) for name, empty in vars(Record()).items()}
    for name, empty in vars(Record()).items():
        if type(known[name]) is not type(empty):
            raise _unreadable(where, f"its {name!r} is not a {type(empty).__name__}")
    return Record(**known)


def _unreadable(where: str, how: str) -> SettingError:
    return SettingError(f"{where} is not the record of a run: {how}. Give the {FILE_NAME} that a run wrote.")


def without_secrets(value: Any) -> Any:
    """Copy data without the entries that are named like secrets, and without the passwords in addresses."""
    if isinstance(value, Mapping):
        secret = re.compile(rf"(.*[_-])?{_SECRET_WORD}", re.IGNORECASE)
        return {name: without_secrets(item) for name, item in value.items() if not secret.fullmatch(str(name))}
    if isinstance(value, list | tuple):
        return [without_secrets(item) for item in value]
    if isinstance(value, str) and "://" in value:
        value = re.sub(r"(?<=://)[^/\s]*@", "", value)
        return re.sub(rf"(?<=[?&;])\w*{_SECRET_WORD}=[^&;\s]*", "", value, flags=re.IGNORECASE)
    return value


def installed_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
