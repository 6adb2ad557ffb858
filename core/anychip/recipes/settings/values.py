"""Gives a value the type of its setting. The setting decides, so `5e-5` is a number and a column `007` is text."""

import dataclasses
import json
import math
import re
import types
import typing
from dataclasses import dataclass
from enum import Enum
from typing import Any, Literal

from anychip.errors import SettingError, suggestion

_SWITCH_WORDS = {
    "true": True,
    "yes": True,
    "on": True,
    "1": True,
    "false": False,
    "no": False,
    "off": False,
    "0": False,
}
_NUMBER = re.compile(r"[+-]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][+-]?\d+)?")
# Here a number in quotes is still a number.
_HOLD_NUMBERS = ("lr_scheduler_kwargs", "config_overrides", "model_config")
_WANTED = {bool: "true or false", int: "a whole number", float: "a number", list: "a list", dict: "a mapping"}


class Plain(str):
    """Text that was written without quotes, and so may stand for a number or a switch."""


@dataclass(frozen=True)
class Given:
    value: Any
    #: The flag, or the place in a file.
    source: str
    #: An earlier run's default. It counts only where this release has another.
    was_default: bool = False


@dataclass(frozen=True)
class Setting:
    kinds: frozenset[type]
    default: Any = None
    choices: tuple[str, ...] = ()
    least: float | None = None

    def convert(self, name: str, given: Given) -> Any:
        value = self._read(given.value)
        if name in _HOLD_NUMBERS and isinstance(value, dict):
            value = {key: guessed(Plain(item)) if isinstance(item, str) else item for key, item in value.items()}
        named = given.source if given.source.startswith("--") else f"{name} in {given.source}"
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

    def _read(self, value: Any) -> Any:
        """`None` if the value is of no kind that the setting takes."""
        if isinstance(value, dict):
            return guessed(value) if dict in self.kinds else None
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
        return self._read_text(text)

    def _read_text(self, text: str) -> Any:
        word = text.strip().lower()
        if bool in self.kinds and word in _SWITCH_WORDS:
            return _SWITCH_WORDS[word]
        if self.kinds & {int, float} and _NUMBER.fullmatch(word) and math.isfinite(number := float(word)):
            if int in self.kinds and number.is_integer():
                return int(word) if word.isdecimal() and len(word) < 30 else int(number)
            if float in self.kinds:
                return number
        if str in self.kinds:
            return text
        return [text] if list in self.kinds else None


def spelt(name: str) -> str:
    """One spelling for names that differ only in case, dashes or spaces."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def guessed(value: Any) -> Any:
    """Inside a mapping no setting gives the type, so unquoted text is read as YAML 1.2 would."""
    if isinstance(value, dict):
        return {key: guessed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [guessed(item) for item in value]
    if not isinstance(value, Plain):
        return value
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    if _NUMBER.fullmatch(value) and len(value) < 30 and not re.match(r"0\d", value):
        return float(value) if re.search("[.eE]", value) else int(value)
    return str(value)


def settings_of(cls: type) -> dict[str, Setting]:
    hints = typing.get_type_hints(cls)
    return {field.name: _setting(field, hints[field.name]) for field in dataclasses.fields(cls) if field.init}


def _setting(field: dataclasses.Field[Any], hint: Any) -> Setting:
    kinds: set[type] = {bool} if field.metadata.get("const") is True else set()
    choices = [choice for choice in field.metadata.get("choices", ()) if isinstance(choice, str)]
    for member in typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,):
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
    return Setting(frozenset(kinds), default, tuple(choices), field.metadata.get("least"))
