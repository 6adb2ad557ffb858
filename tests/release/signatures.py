"""Writes a signature as text, and finds what would break a call written for an earlier one."""

import ast
import dataclasses
import inspect
from typing import NamedTuple


def literal(value):
    """Return a value's source text, or "..." for one that is not plain data."""
    try:
        return repr(ast.literal_eval(repr(value)))
    except (ValueError, SyntaxError):
        return "..."


class _Source(str):
    __repr__ = str.__str__


def signature_text(function):
    """Return the signature without annotations or `self`, such as "(folder, *, keep=None)"."""
    fields = dataclasses.fields(function) if dataclasses.is_dataclass(function) else ()
    made = {field.name: field.default_factory() for field in fields if callable(field.default_factory)}
    parameters = [
        each.replace(
            annotation=each.empty,
            default=each.empty if each.default is each.empty else _Source(literal(made.get(name, each.default))),
        )
        for name, each in inspect.signature(function).parameters.items()
        if name != "self"
    ]
    return str(inspect.Signature(parameters))


class _Parameter(NamedTuple):
    position: int | None
    by_keyword: bool
    default: str | None


def _parse(text):
    """Return the named parameters, and which of `*args` and `**kwargs` the signature has."""
    parsed = ast.parse(f"def function{text}: ...").body[0].args
    positional = [*parsed.posonlyargs, *parsed.args]
    defaults = [None] * (len(positional) - len(parsed.defaults)) + parsed.defaults + parsed.kw_defaults
    parameters = {
        each.arg: _Parameter(
            position=positional.index(each) if each in positional else None,
            by_keyword=each not in parsed.posonlyargs,
            default=default and ast.unparse(default),
        )
        for each, default in zip([*positional, *parsed.kwonlyargs], defaults, strict=True)
    }
    return parameters, {name for name, has in (("*args", parsed.vararg), ("**kwargs", parsed.kwarg)) if has}


def _change(before, now):
    if now is None:
        return "is gone"
    if before.position not in (None, now.position):
        return "has moved"
    if before.by_keyword and not now.by_keyword:
        return "is no longer a keyword"
    if before.default not in (None, now.default):
        return "is now required" if now.default is None else f"has the default {now.default}, not {before.default}"
    return None


def breaking_changes(released, current):
    """List the differences between two signatures that could break a call. An optional parameter may be added."""
    (before, variadic_before), (now, variadic_now) = _parse(released), _parse(current)
    changes = {name: _change(parameter, now.get(name)) for name, parameter in before.items()}
    changes |= {name: "is new and required" for name in now if name not in before and now[name].default is None}
    changes |= dict.fromkeys(sorted(variadic_before - variadic_now), "is gone")
    if "*args" in variadic_before:  # A new positional parameter would take the first of them.
        changes |= {
            name: "is new before *args" for name in now if name not in before and now[name].position is not None
        }
    return [f"{name} {change}" for name, change in changes.items() if change]
