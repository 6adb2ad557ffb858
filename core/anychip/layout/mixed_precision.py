"""The run's precision, with its loss scale and a way to suspend it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import torch
from torch import nn

from anychip.attributes import replaced
from anychip.batching.tensors import map_tensors
from anychip.contracts import Precision
from anychip.layout.forward_scope import ForwardScope
from anychip.layout.loss_scale import LossScale

HALF_PRECISION = (torch.float16, torch.bfloat16)


class MixedPrecision:
    def __init__(self, name: str, implementation: Precision) -> None:
        self.name = name
        self.implementation = implementation
        self.loss_scale = LossScale() if implementation.needs_loss_scaling else None

    @property
    def scale(self) -> float:
        """The factor on the loss, and so on the gradients until they are unscaled."""
        return self.loss_scale.scale if self.loss_scale else 1.0

    def autocast(self) -> AbstractContextManager[object]:
        return self.implementation.autocast()

    @contextmanager
    def autocast_forward(self, model: nn.Module) -> Iterator[None]:
        """Autocast only the model's forward pass, with outputs in fp32, as the stock Trainer does."""
        scope = ForwardScope(self.autocast, partial(map_tensors, widened))
        with nullcontext() if self.name == "fp32" else scope.attach(model):
            yield

    def suspended(self) -> AbstractContextManager[None]:
        """A context in which nothing is autocast or scaled."""
        return replaced(self, implementation=Precision(), loss_scale=None)


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in HALF_PRECISION else tensor
