"""Checks `backend_options` against the data class that a backend declares."""

import dataclasses
import types
import typing
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from pathlib import PurePath
from typing import Any

from anychip.contracts import BackendSpec
from anychip.errors import AnychipError, SettingError, describe, suggestion


def build_options(spec: BackendSpec, given: Mapping[str, Any]) -> Any:
    known = [field.name for field in dataclasses.fields(spec.options)] if spec.options else []
    for name in given:
        if name not in known:
            raise SettingError(
                f"The {spec.name!r} backend has no option {name!r}.{suggestion(str(name), known)} "
                f"Its backend_options are: {', '.join(known) or 'none'}. Leave it out, or choose another backend."
            )
    if spec.options is None:
        return None
    values = {name: _checked(name, value, _hint(spec.options, name)) for name, value in given.items()}
    try:
        return spec.options(**values)
    except AnychipError:
        raise
    except Exception as error:
        raise SettingError(
            f"The {spec.name!r} backend refuses its backend_options ({describe(error)}). Correct them."
        ) from error


def _hint(options: type, name: str) -> Any:
    """One at a time, since a plugin must not import torch, and may name its types only for a type checker."""
    owner = next(cls for cls in options.__mro__ if name in getattr(cls, "__annotations__", ()))
    alone = type(name, (), {"__annotations__": {name: owner.__annotations__[name]}, "__module__": owner.__module__})
    try:
        return typing.get_type_hints(alone)[name]
    except NameError:
        return Any


def _checked(name: str, value: Any, hint: Any) -> Any:
    try:
        return _converted(value, hint)
    except (TypeError, ValueError):
        wanted = f"a value of type {hint.__name__ if type(hint) is type else hint}"
        if isinstance(hint, type) and issubclass(hint, Enum):
            wanted = f"one of {', '.join(repr(member.value) for member in hint)}"
        raise SettingError(f"The backend option {name!r} is {value!r}. Give {wanted}.") from None


def _converted(value: Any, hint: Any) -> Any:
    """A flag, a file or a variable can only give what JSON has, so an enum, a path or a tuple is made from that."""
    origin, members = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        for member in members:
            with suppress(TypeError, ValueError):
                return _converted(value, member)
        raise ValueError(value)
    if (origin or hint) in (list, tuple) and isinstance(value, list | tuple):
        each = members if origin is tuple and ... not in members else (members[:1] or (Any,)) * len(value)
        return (origin or hint)(_converted(*pair) for pair in zip(value, each, strict=True))
    if origin is None and isinstance(hint, type) and issubclass(hint, Enum | PurePath):
        return hint(value)
    if not _fits(value, hint):
        raise ValueError(value)
    return value


def _fits(value: object, hint: Any) -> bool:
    if typing.get_origin(hint) is typing.Literal:
        return value in typing.get_args(hint)
    if hint in (int, float):
        return isinstance(value, int | hint) and not isinstance(value, bool)
    return hint is Any or isinstance(value, typing.get_origin(hint) or hint)
