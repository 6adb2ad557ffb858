"""Builds the request: `Runtime`'s keywords, then the arguments, then the environment, then the defaults."""

import dataclasses
import json
import os
from collections.abc import Callable, Mapping
from typing import Any

from anychip.arguments.choices import Choice, Choices
from anychip.arguments.launcher import launcher_choices
from anychip.contracts import Request
from anychip.errors import SettingError

_WORDS = {
    "1": True,
    "true": True,
    "yes": True,
    "on": True,
    "0": False,
    "false": False,
    "no": False,
    "off": False,
}


def _name(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("a name")
    return value.strip()


def _switch(value: Any) -> bool:
    if (word := str(value).strip().lower()) not in _WORDS:
        raise ValueError("true or false")
    return _WORDS[word]


def _size(value: Any) -> int:
    if not str(value).strip().isdecimal() or int(value) < 1:
        raise ValueError("a whole number, 1 or more")
    return int(value)


def _mapping(value: Any) -> dict[str, Any]:
    try:
        return {**(json.loads(value) if isinstance(value, str) else value)}
    except (TypeError, ValueError):
        raise ValueError("a dictionary, or a JSON object") from None


def _verify(value: Any) -> bool | str:
    if (word := str(value).strip().lower()) not in (*_WORDS, "auto"):
        raise ValueError("'auto', true or false")
    return _WORDS.get(word, "auto")


def _speedups(value: Any) -> bool | tuple[str, ...]:
    if str(value).strip().lower() in _WORDS:
        return _switch(value)
    names = value.split(",") if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise ValueError("true, false or a list of names")
    return tuple(name.strip() for name in names) or False


#: `Runtime`'s keywords, each with what checks and converts its value, which may be text.
KEYWORDS: dict[str, Callable[[Any], Any]] = {
    "backend": _name,
    "precision": _name,
    "zero_1": _switch,
    "tensor_parallel_size": _size,
    "tensor_parallel_plan": _mapping,
    "fully_shard": _switch,
    "verify": _verify,
    "speedups": _speedups,
    "backend_options": _mapping,
}


def keyword_choices(values: Mapping[str, Any], source: Callable[[str], str]) -> Choices:
    """The keywords that are given. A false or 0 counts as given; only `None` does not."""
    choices = Choices()
    for name, convert in KEYWORDS.items():
        if (value := values.get(name)) is not None:
            try:
                choices[name] = Choice(convert(value), source(name))
            except ValueError as wanted:
                raise SettingError(f"{source(name)} is {value!r}. Give {wanted}.") from None
    return choices


def _variable(keyword: str) -> str:
    return f"ANYCHIP_{keyword.upper()}"


def merge(*levels: Choices) -> Choices:
    """Each setting from the first level that has it. A device type is a way to name the backend."""
    merged = Choices()
    for level in levels:
        taken = {*merged, *(("backend", "device_type") if merged.keys() & {"backend", "device_type"} else ())}
        merged.update({name: choice for name, choice in level.items() if name not in taken})
    return merged


def with_environment(explicit: Choices) -> Choices:
    variables = {name: os.environ.get(_variable(name)) or None for name in KEYWORDS if name not in explicit}
    return merge(explicit, keyword_choices(variables, _variable), launcher_choices())


def to_request(choices: Choices) -> Request:
    names = {field.name for field in dataclasses.fields(Request)}
    return Request(**{name: choice.value for name, choice in choices.items() if name in names})
