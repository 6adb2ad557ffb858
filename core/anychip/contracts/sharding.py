"""The contracts for sharding a model, or its optimizer's state, across ranks."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


class ModelParallel:
    """Shards one model. The base class leaves it unsharded.

    `name` is a parameter's name, which sharding must not change. `tensor` is that parameter or anything shaped
    like it: its gradient, or a moment of the optimizer.
    """

    #: The backward pass already averages gradients over the data-parallel ranks.
    averages_gradients: bool = False
    #: It implements `shard_from`. Otherwise each rank reads the full model before `shard` is called.
    reads_shards: bool = False

    def shard(self, model: torch.nn.Module) -> None:
        """Shard the model in place and put it on the device. Every rank starts with the same weights."""

    def shard_from(self, model: torch.nn.Module, read: Callable[[str], torch.Tensor]) -> None:
        """Shard a model that has weights on the meta device, fill those, and put it on the device.

        `read` returns a full weight by its name. All ranks call it once for each, in the same order. The tensor may
        not have been read from its file yet: `narrow` it to this rank's shard, and then `clone` that. The same then
        holds for what `scatter` is given.
        """
        raise NotImplementedError

    def local(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return this rank's shard, as a plain tensor that shares memory with `tensor`."""
        return tensor

    def shard_count(self, tensor: torch.Tensor) -> int:
        """Return how many distinct shards a parameter has."""
        return 1

    def gather(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Return the full tensor, as the unsharded model would hold it. Called by every rank that has a shard."""
        return tensor

    def scatter(self, name: str, whole: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
        """Shard the full tensor `whole` as `parameter` is sharded. This inverts `gather`, without communication."""
        return whole

    def finish_gradients(self, model: torch.nn.Module) -> None:
        """Do any reduction that the gradients still need. Called after each step's last backward pass."""

    def release(self, model: torch.nn.Module) -> None:
        """Free the weights that a forward pass gathered. Called when no backward pass will follow."""


class Zero1:
    """Shards one optimizer's state. The base class keeps the full state on every rank."""

    def shard(self, optimizer: torch.optim.Optimizer, local: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Decide which rank holds which state. `local` returns this rank's shard of a parameter."""

    def holder(self, parameter: torch.Tensor) -> int | None:
        """The data-parallel rank that holds a parameter's state, or `None` if all do."""
        return None

    def step(self, optimizer: torch.optim.Optimizer) -> None:
        """Update every parameter on every rank, from gradients that are already averaged and clipped."""
        optimizer.step()
