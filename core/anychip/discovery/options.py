"""Checks `backend_options` against the data class that a backend declares."""

import dataclasses
import types
import typing
from collections.abc import Mapping
from typing import Any

from anychip.contracts import BackendSpec
from anychip.errors import SettingError, suggestion


def build_options(spec: BackendSpec, given: Mapping[str, Any]) -> Any:
    known = [field.name for field in dataclasses.fields(spec.options)] if spec.options else []
    for name in given:
        if name not in known:
            raise SettingError(
                f"The {spec.name!r} backend has no option {name!r}.{suggestion(str(name), known)} "
                f"Its backend_options are: {', '.join(known) or 'none'}."
            )
    if spec.options is None:
        return None
    hints = typing.get_type_hints(spec.options)
    for name, value in given.items():
        if not _fits(value, hints[name]):
            wanted = hints[name].__name__ if isinstance(hints[name], type) else hints[name]
            raise SettingError(f"The backend option {name!r} is {value!r}. Give a value of type {wanted}.")
    return spec.options(**given)


def _fits(value: object, hint: Any) -> bool:
    origin = typing.get_origin(hint)
    if origin in (typing.Union, types.UnionType):
        return any(_fits(value, member) for member in typing.get_args(hint))
    if origin is typing.Literal:
        return value in typing.get_args(hint)
    if hint in (int, float):
        return isinstance(value, int | hint) and not isinstance(value, bool)
    return hint is Any or isinstance(value, origin or hint)
