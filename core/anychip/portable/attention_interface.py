"""Finds the layers that compute attention through transformers' interface, and the functions that they call."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS


def names_in_forward(module: nn.Module) -> tuple[str, ...]:
    """The global names and attributes that the `forward` of a module's class mentions."""
    return getattr(getattr(inspect.unwrap(type(module).forward), "__code__", None), "co_names", ())


def attention_layers(module: nn.Module) -> list[nn.Module]:
    return [each for each in module.modules() if "ALL_ATTENTION_FUNCTIONS" in names_in_forward(each)]


def own_attention(layer: nn.Module, implementation: str | None) -> Callable[..., Any]:
    """The attention function of this name. Each family has an eager one of its own."""
    if implementation not in (None, "eager"):
        return ALL_ATTENTION_FUNCTIONS[implementation]  # type: ignore[no-any-return]
    files = (inspect.getmodule(kind) for kind in type(layer).__mro__)
    return next(file.eager_attention_forward for file in files if hasattr(file, "eager_attention_forward"))  # type: ignore[no-any-return,union-attr]
