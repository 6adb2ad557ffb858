"""Checks `backend_options` and `plugin_options` against the data classes that plugins declare."""

import dataclasses
import typing
from collections.abc import Mapping
from enum import Enum

from anychip.contracts import BackendSpec, OptionsSpec
from anychip.discovery.registry import collect
from anychip.errors import AnychipError, BackendError, SettingError, describe, suggestion


def build_options(spec: BackendSpec, given: Mapping[str, object]) -> object:
    """Build the backend's options from those that the user gave, or `None` if it declares none."""
    return _build(spec, "backend", given)


def build_plugin_options(given: Mapping[str, object]) -> dict[str, object]:
    """Build the options of every plugin that declares some, by name."""
    collected, specs = collect("anychip_options", OptionsSpec), dict[str, OptionsSpec]()
    for found in collected.offers:
        if specs.setdefault(found.offer.name, found.offer) is not found.offer:
            raise BackendError(
                f"The {found.source} and another both declare options as {found.offer.name!r}. Remove one."
            )
    for name, values in given.items():
        if name not in specs:
            raise SettingError(
                f"plugin_options names {name!r}, for which no plugin has options.{suggestion(str(name), specs)} Those "
                f"that have are: {', '.join(specs) or 'none'}. Install it, or leave it out."
                + collected.explain_failures()
            )
        if not isinstance(values, Mapping):
            raise SettingError(f"plugin_options gives {name!r} the value {values!r}. Give a dictionary of its options.")
    return {
        name: _build(spec, "plugin", typing.cast(Mapping[str, object], given.get(name, {})))
        for name, spec in specs.items()
    }


def _build(spec: BackendSpec | OptionsSpec, kind: str, given: Mapping[str, object]) -> object:
    known = [field.name for field in dataclasses.fields(spec.options)] if spec.options else []
    for name in given:
        if name not in known:
            raise SettingError(
                f"The {spec.name!r} {kind} has no option {name!r}.{suggestion(str(name), known)} "
                f"Its {kind}_options are: {', '.join(known) or 'none'}. Leave it out, or choose another {kind}."
            )
    if spec.options is None:
        return None
    values = {
        name: _checked(f"The {kind} option {name!r}", value, _hint(spec.options, name)) for name, value in given.items()
    }
    try:
        return spec.options(**values)
    except AnychipError:
        raise
    except Exception as error:
        raise SettingError(
            f"The {spec.name!r} {kind} refuses its {kind}_options ({describe(error)}). Correct them."
        ) from error


def _hint(options: type, name: str) -> object:
    """Resolve one field's type alone, since a plugin may name the types of others only for a type checker."""
    owner = next(cls for cls in options.__mro__ if name in getattr(cls, "__annotations__", ()))
    alone = type(name, (), {"__annotations__": {name: owner.__annotations__[name]}, "__module__": owner.__module__})
    try:
        return typing.get_type_hints(alone)[name]
    except NameError:
        return object


def _checked(option: str, value: object, hint: object) -> object:
    from anychip.conversion import convert_strictly

    try:
        return convert_strictly(value, hint)
    except (TypeError, ValueError):
        wanted = f"a value of type {hint.__name__ if type(hint) is type else hint}"
        if isinstance(hint, type) and issubclass(hint, Enum):
            wanted = f"one of {', '.join(repr(member.value) for member in hint)}"
        raise SettingError(f"{option} is {value!r}. Give {wanted}.") from None
