"""Gives a value the type of its setting. The setting decides, so `5e-5` is a number and a column `007` is text."""

import dataclasses
import json
import re
import types
import typing
from dataclasses import dataclass
from enum import Enum
from typing import Any, Literal

from anychip.conversion import INTEGER, NUMBER, SWITCH, Converter, guess_types, union_members
from anychip.errors import SettingError, suggestion

# A setting that takes several of these takes the first that fits.
_SCALARS: dict[type, Converter[object]] = {bool: SWITCH, int: INTEGER, float: NUMBER}
_WANTED = {**{kind: converter.wanted for kind, converter in _SCALARS.items()}, list: "a list", dict: "a mapping"}
# In these mappings a number in quotes is still a number.
_HOLD_NUMBERS = ("lr_scheduler_kwargs", "config_overrides", "model_config")


class Unquoted(str):
    """Text that was written without quotes, and so may stand for a number or a switch."""


@dataclass(frozen=True)
class Given:
    """A setting's value, and where it came from."""

    value: Any
    #: The flag, or the place in a file, in words for the user.
    source: str
    is_flag: bool = False
    #: Whether it comes from the run that is repeated.
    is_inherited: bool = False
    #: Whether it was that run's default, which counts only where this release has another.
    was_default: bool = False

    def with_value(self, value: object) -> "Given":
        return dataclasses.replace(self, value=value)


@dataclass(frozen=True)
class SettingSpec:
    """The values that a setting takes."""

    kinds: frozenset[type]
    default: object = None
    choices: tuple[str, ...] = ()
    least: float | None = None

    def convert(self, name: str, given: Given) -> Any:
        """Return the value in the setting's type, or refuse it in the name of its source."""
        value = self._read(given.value)
        if name in _HOLD_NUMBERS and isinstance(value, dict):
            value = {key: guess_types(item) if isinstance(item, str) else item for key, item in value.items()}
        named = given.source if given.is_flag else f"{name} in {given.source}"
        if value is None:
            wanted = " or ".join(text for kind, text in _WANTED.items() if kind in self.kinds) or "one text"
            shown = "not usable" if name.endswith("token") else f"{given.value!r:.80}"
            raise SettingError(f"{named} is {shown}. Give {wanted}.")
        if self.choices and isinstance(value, str):
            spellings = {spelt(choice): choice for choice in self.choices}
            if spelt(value) not in spellings:
                nearest = suggestion(value, self.choices)
                raise SettingError(f"{named} is {value!r}.{nearest} Give one of: {', '.join(self.choices)}.")
            return spellings[spelt(value)]
        if self.least is not None and value < self.least:
            raise SettingError(f"{named} is {value}. Give {self.least} or more.")
        return value

    def _read(self, value: object) -> Any:
        """Return the converted value, or `None` if it is of no kind that the setting takes."""
        if isinstance(value, dict):
            return guess_types(value, Unquoted) if dict in self.kinds else None
        if isinstance(value, list | tuple):
            flat = all(isinstance(item, str | int | float) for item in value)
            return [str(item) for item in value] if list in self.kinds and flat else None
        text = json.dumps(value) if isinstance(value, bool) else str(value)
        if self.kinds & {dict, list} and text.lstrip().startswith(("{", "[")):
            try:
                return self._read(json.loads(text))
            except (ValueError, RecursionError):
                if text.lstrip().startswith("{") and dict in self.kinds:
                    return None
        for kind, converter in _SCALARS.items():
            if kind in self.kinds and (scalar := converter.read(text)) is not None:
                return scalar
        if str in self.kinds:
            return text
        return [text] if list in self.kinds else None


def spelt(name: str) -> str:
    """Return one spelling for names that differ only in case, dashes or spaces."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def settings_of(cls: type) -> dict[str, SettingSpec]:
    """Describe each field of a data class as a setting."""
    hints = typing.get_type_hints(cls)
    return {field.name: _setting(field, hints[field.name]) for field in dataclasses.fields(cls) if field.init}


def _setting(field: dataclasses.Field[Any], hint: object) -> SettingSpec:
    kinds: set[type] = {bool} if field.metadata.get("const") is True else set()
    choices = [choice for choice in field.metadata.get("choices", ()) if isinstance(choice, str)]
    for member in union_members(hint):
        kind = typing.get_origin(member) or member
        if kind is Literal:
            kinds |= set(map(type, typing.get_args(member)))
            choices += [choice for choice in typing.get_args(member) if isinstance(choice, str)]
        elif isinstance(kind, type) and issubclass(kind, Enum):
            kinds.add(str)
            choices += [choice.value for choice in kind]
        elif kind is not types.NoneType:
            kinds.add(kind if kind in (str, *_WANTED) else dict)
    default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    default = default.value if isinstance(default, Enum) else default
    return SettingSpec(frozenset(kinds), default, tuple(choices), field.metadata.get("least"))
