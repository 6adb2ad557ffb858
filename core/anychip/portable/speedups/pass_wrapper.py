"""Puts code around a module's `forward` for one pass."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from copy import deepcopy
from functools import partial, update_wrapper
from typing import Any

from torch import nn

from anychip.attributes import replaced


class _PassWrapper(partial[object]):
    def __deepcopy__(self, memo: dict[int, Any]) -> object:
        """A model that is copied during the pass, as for a new teacher, gets its own `forward` without the wrapper."""
        return deepcopy(vars(self)["__wrapped__"], memo)


def around_forward(module: nn.Module, around: Callable[..., object]) -> AbstractContextManager[None]:
    """Call `around(forward, ...)` in place of `forward` for a while. It keeps the signature, which `generate` reads."""
    return replaced(module, forward=update_wrapper(_PassWrapper(around, module.forward), module.forward, updated=()))
