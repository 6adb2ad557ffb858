"""Spreading a model, or its optimizer's state, over processes."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


class ModelParallel:
    """One model's sharding. The base class leaves the model whole.

    `name` is a parameter's name, which sharding must not change. `tensor` is that parameter or anything shaped
    like it: its gradient, or a moment of the optimizer.
    """

    #: Backward already averages gradients over the data-parallel processes.
    averages_gradients: bool = False

    def shard(self, model: torch.nn.Module) -> None:
        """Shard the model in place and put it on the device. Every process starts with the same weights."""

    def local(self, tensor: torch.Tensor) -> torch.Tensor:
        """This process's part, as a plain tensor that shares its memory."""
        return tensor

    def shard_count(self, tensor: torch.Tensor) -> int:
        """Into how many different parts a parameter is cut."""
        return 1

    def gather(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor as the unsharded model would hold it. Called by every process that has a part."""
        return tensor

    def scatter(self, name: str, whole: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
        """The inverse of `gather`, without communication: `whole`, sharded as `parameter` is."""
        return whole

    def finish_gradients(self, model: torch.nn.Module) -> None:
        """Complete the gradients, once for each optimizer step, after its last backward pass."""

    def release(self, model: torch.nn.Module) -> None:
        """Give up what a forward pass gathered, when no backward pass will follow."""


class Zero1:
    """One optimizer's sharding. The base class keeps all its state in every process."""

    def shard(self, optimizer: torch.optim.Optimizer, local: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Decide which process holds which state. `local` gives this process's part of a parameter."""

    def holder(self, parameter: torch.Tensor) -> int | None:
        """The data-parallel rank that holds a parameter's state, or `None` if all do."""
        return None

    def step(self, optimizer: torch.optim.Optimizer) -> None:
        """Update every parameter in every process, from gradients that are already averaged and clipped."""
        optimizer.step()
