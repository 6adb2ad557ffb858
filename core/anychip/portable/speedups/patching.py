"""Finds the parts of a model that speed-ups replace, and replaces them for a while."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from transformers import PreTrainedModel


@contextmanager
def patched(target: object, name: str, value: object) -> Iterator[None]:
    attributes = vars(target)
    had, before = name in attributes, attributes.get(name)
    attributes[name] = value
    try:
        yield
    finally:
        if had:
            attributes[name] = before
        else:
            del attributes[name]


def pretrained_models(model: nn.Module) -> list[Any]:
    """The outermost of transformers' models in it, which PEFT or a user's own module may wrap."""
    if isinstance(model, PreTrainedModel):
        return [model]
    return list(dict.fromkeys(found for child in model.children() for found in pretrained_models(child)))


def is_stock(module: nn.Module) -> bool:
    return type(module).forward.__module__.startswith("transformers.") and "forward" not in vars(module)


def has_hooks(module: nn.Module) -> bool:
    return any(value for name, value in vars(module).items() if name.startswith(("_forward_", "_backward_")))
