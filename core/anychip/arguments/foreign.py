"""Converts a vendor's own class of arguments, which may lack fields that the stock Trainer reads."""

import dataclasses
from typing import TypeVar

import transformers

from anychip.errors import SettingError

T = TypeVar("T", bound=transformers.TrainingArguments)


def converted(args: object, cls: type[T]) -> T:
    """Copy the values into `cls`. Attributes that it does not know stay attributes, for plugins to read."""
    if not dataclasses.is_dataclass(args) or isinstance(args, type):
        raise SettingError(f"args is {args!r}. Pass a transformers.TrainingArguments.")
    shared = {field.name for field in dataclasses.fields(cls) if field.init} & vars(args).keys()
    result = cls(**{name: getattr(args, name) for name in shared})
    vars(result).update(
        {name: value for name, value in vars(args).items() if not (hasattr(cls, name) or name in vars(result))}
    )
    return result
