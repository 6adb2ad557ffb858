"""Communication between processes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeVar

if TYPE_CHECKING:
    import torch

    from anychip.contracts.request import DataParallelOptions

T = TypeVar("T")
Reduction = Literal["sum", "mean", "max", "min"]


class DataParallel(ABC):
    """Averages one model's gradients over a group while its backward pass runs."""

    #: What to call for a forward pass.
    module: torch.nn.Module

    @abstractmethod
    def no_sync(self) -> AbstractContextManager[object]:
        """A context in which forward and backward passes only accumulate."""


class Collectives(ABC):
    """A group of processes, each of which must make the same calls in the same order.

    Tensors may be on the device or on the host.
    """

    #: This process's index in the group.
    rank: int
    size: int

    @abstractmethod
    def all_reduce(self, tensor: torch.Tensor, op: Reduction = "sum") -> torch.Tensor:
        """Combine the processes' tensors, in place. Returns `tensor`."""

    @abstractmethod
    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Join the processes' tensors along their first dimension, whose size may differ."""

    @abstractmethod
    def all_gather_object(self, value: T) -> list[T]:
        """Every process's value, in order of rank."""

    @abstractmethod
    def broadcast(self, tensor: torch.Tensor, source: int = 0) -> torch.Tensor:
        """Overwrite `tensor` with that of rank `source`. Returns `tensor`."""

    @abstractmethod
    def barrier(self) -> None:
        """Wait until every process has arrived."""

    @abstractmethod
    def split(self, members: Sequence[Sequence[int]]) -> Collectives:
        """Divide the processes into groups of the given ranks, and return this process's."""

    def reduce_scatter(self, tensor: torch.Tensor, op: Reduction = "sum") -> torch.Tensor:
        """Combine the tensors and return this process's part of the first dimension, as `tensor_split` cuts."""
        return self.all_reduce(tensor.clone(), op).tensor_split(self.size)[self.rank]

    def broadcast_object(self, value: T, source: int = 0) -> T:
        """The value of rank `source`."""
        return self.all_gather_object(value)[source]

    def sum_numbers(self, numbers: Sequence[float]) -> list[float]:
        """Add up plain numbers, place by place, without waiting for the device."""
        return [sum(column) for column in zip(*self.all_gather_object(list(numbers)), strict=True)]

    def __deepcopy__(self, memo: object) -> Collectives:
        """A copy of a model still talks to the same processes."""
        return self

    def data_parallel(self, model: torch.nn.Module, options: DataParallelOptions) -> DataParallel | None:
        """Wrap a model to average its gradients during backward. With `None` the core does so afterwards."""
        return None


@dataclass(frozen=True, kw_only=True)
class Groups:
    """The processes as a grid of `data.size` rows, each of `tensor.size` neighbouring ranks."""

    world: Collectives
    #: The processes that hold the same part of the model and see different rows.
    data: Collectives
    #: The processes that see the same rows and hold different parts of the model.
    tensor: Collectives
