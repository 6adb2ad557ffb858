"""Watches a model's output for an auxiliary loss, such as a router's, that the real loss includes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import nn


class AuxiliaryWatch:
    """Such a loss balances experts over the whole batch, at a weight so small that rounding may hide it."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.is_in_the_loss = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        with self._model.register_forward_hook(self._note_outputs):
            yield

    def _note_outputs(self, model: nn.Module, inputs: object, outputs: object) -> None:
        for name, value in outputs.items() if isinstance(outputs, Mapping) else ():
            if str(name).endswith("aux_loss") and hasattr(outputs, "router_logits") and getattr(value, "grad_fn", None):
                value.register_hook(self._note_gradient)

    def _note_gradient(self, gradient: torch.Tensor | None) -> None:
        self.is_in_the_loss = self.is_in_the_loss or (gradient is not None and bool(gradient.any()))
