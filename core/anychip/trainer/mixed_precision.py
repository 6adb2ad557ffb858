"""Runs a model's forward pass under autocast, wherever it is called from, and only for a while."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from anychip.batching import map_tensors
from anychip.runtime.parts import Parts


@contextmanager
def autocast_forward(model: nn.Module, parts: Parts) -> Iterator[None]:
    """Outputs come back in fp32, so a custom loss is computed as it is under the stock Trainer."""
    if parts.precision_name == "fp32":
        yield
        return
    active: list[ExitStack] = []

    def enter(*_: object) -> None:
        active.append(ExitStack())
        active[-1].enter_context(parts.autocast())

    def leave(module: nn.Module, inputs: object, output: Any) -> Any:
        if active:
            active.pop().close()
        return map_tensors(_widened, output)

    try:
        with model.register_forward_pre_hook(enter), model.register_forward_hook(leave, always_call=True):
            yield
    finally:
        # Ctrl-C inside a forward pass skips the hook.
        while active:
            active.pop().close()


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
