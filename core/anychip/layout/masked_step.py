"""Lets a lazy device undo an update that is not finite, so that the host need not read the device to skip it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.optim import Optimizer

from anychip.layout.optimizer_kinds import optimized_weights


@contextmanager
def undone_unless(finite: torch.Tensor, optimizer: Optimizer) -> Iterator[None]:
    """Put back the weights and state that the block updates, unless `finite`. State that it creates becomes zero."""

    def on_device() -> list[torch.Tensor]:
        state = [value for entry in optimizer.state.values() for value in entry.values()]
        tensors = [weight for weight in optimized_weights(optimizer) if weight.grad is not None] + state
        return [each for each in tensors if isinstance(each, torch.Tensor) and each.device == finite.device]

    before = {tensor: tensor.detach().clone() for tensor in on_device()}
    yield
    with torch.no_grad():
        for tensor in on_device():
            tensor.copy_(torch.where(finite, tensor, before.get(tensor, 0.0)))
