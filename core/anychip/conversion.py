"""Gives a type to a value from a flag, a file or a variable. pydantic is slow to load, so import this late."""

import re
import types
import typing
from contextlib import suppress
from enum import Enum
from functools import partial
from pathlib import PurePath
from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, FiniteFloat, Json, PositiveInt, Strict, TypeAdapter

from anychip.errors import SettingError

T = TypeVar("T", covariant=True)

# A leading zero, or this many digits, marks an identifier.
_BARE_NUMBER = re.compile(r"(?!0\d|.{30})[+-]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][+-]?\d+)?")


class Converter(Generic[T]):
    """Reads a value as the first of some pydantic types that accepts it. `wanted` describes them to the user."""

    def __init__(self, wanted: str, *hints: Any) -> None:
        self.wanted = wanted
        self._adapters: list[TypeAdapter[T]] = [TypeAdapter(hint) for hint in hints]

    def read(self, value: object) -> T | None:
        """Return the converted value, or `None` if no type accepts it."""
        for adapter in self._adapters:
            with suppress(ValueError):
                return adapter.validate_python(value)
        return None

    def require(self, value: object, source: str) -> T:
        """Return the converted value, or refuse it in the name of its source."""
        if (converted := self.read(value)) is None:
            raise SettingError(f"{source} is {value!r}. Give {self.wanted}.")
        return converted


def _word(value: object) -> str:
    word = str(value).strip().lower()
    if word in ("t", "f", "y", "n"):  # pydantic takes these for switches, but one may name a folder.
        raise ValueError(word)
    return word


def _number(value: object) -> float:
    """Parse as Python does, since pydantic refuses `1e3` as an integer, and digits that are not ASCII."""
    text = str(value).strip()
    if not (number := float(text)).is_integer():
        return number
    return int(text) if text.isdecimal() else int(number)


#: Marks a type whose text may have any letter case, and spaces around it.
AS_WORD = BeforeValidator(_word)
Switch = Annotated[bool, AS_WORD]

SWITCH = Converter[bool]("true or false", Switch)
INTEGER = Converter[int]("a whole number", Annotated[int, BeforeValidator(_number)])
SIZE = Converter[int]("a whole number, 1 or more", Annotated[PositiveInt, BeforeValidator(_number)])
NUMBER = Converter[float]("a number", Annotated[FiniteFloat, BeforeValidator(_number)])
MAPPING = Converter[dict[str, object]]("a dictionary, or a JSON object", dict, Annotated[dict, Json])


def guess_types(value: object, text_type: type[str] = str) -> Any:
    """Read each `text_type` in nested data as YAML 1.2 would, for where nothing declares a type."""
    if isinstance(value, dict):
        return {key: guess_types(item, text_type) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [guess_types(item, text_type) for item in value]
    if not isinstance(value, text_type):
        return value
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    if not _BARE_NUMBER.fullmatch(value):
        return str(value)
    return float(value) if re.search("[.eE]", value) else int(value)


def union_members(hint: object) -> tuple[Any, ...]:
    """Return the members of a union in order, or any other type alone."""
    return typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)


def convert_strictly(value: object, hint: object) -> object:
    """Return a value of the type, or raise `ValueError`. Text is never a number here.

    A flag, a file or a variable can give only what JSON has, so an enum, a path or a tuple is made from that.
    """
    return TypeAdapter(_strict(hint)).validate_python(value)


def _strict(hint: Any) -> Any:
    """Rewrite a type for pydantic, whose own strict mode would make no enum, path or tuple."""
    kind, members = typing.get_origin(hint) or hint, typing.get_args(hint)
    if kind in (typing.Union, types.UnionType):
        return Annotated[typing.Union[tuple(map(_strict, members))], Field(union_mode="left_to_right")]  # noqa: UP007
    if kind in (list, tuple):
        return kind[tuple(map(_strict, members))] if members else kind
    if kind in (int, float):
        return Annotated[int, Strict()] | Annotated[kind, Strict()]
    if kind in (Any, Literal, ...) or issubclass(kind, Enum | PurePath):
        return hint
    return Annotated[Any, AfterValidator(partial(_instance, kind))]


def _instance(kind: type, value: object) -> object:
    """Check the class alone, where pydantic's `InstanceOf` would need the type of each of its fields."""
    if not isinstance(value, kind):
        raise ValueError(value)
    return value
