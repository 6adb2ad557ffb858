"""Checks `backend_options` against the data class that a backend declares."""

import dataclasses
import typing
from collections.abc import Mapping
from enum import Enum

from anychip.contracts import BackendSpec
from anychip.errors import AnychipError, SettingError, describe, suggestion


def build_options(spec: BackendSpec, given: Mapping[str, object]) -> object:
    """Build the backend's options from those that the user gave, or `None` if it declares none."""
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


def _hint(options: type, name: str) -> object:
    """Resolve one field's type alone, since a plugin may name the types of others only for a type checker."""
    owner = next(cls for cls in options.__mro__ if name in getattr(cls, "__annotations__", ()))
    alone = type(name, (), {"__annotations__": {name: owner.__annotations__[name]}, "__module__": owner.__module__})
    try:
        return typing.get_type_hints(alone)[name]
    except NameError:
        return object


def _checked(name: str, value: object, hint: object) -> object:
    from anychip.conversion import convert_strictly

    try:
        return convert_strictly(value, hint)
    except (TypeError, ValueError):
        wanted = f"a value of type {hint.__name__ if type(hint) is type else hint}"
        if isinstance(hint, type) and issubclass(hint, Enum):
            wanted = f"one of {', '.join(repr(member.value) for member in hint)}"
        raise SettingError(f"The backend option {name!r} is {value!r}. Give {wanted}.") from None
