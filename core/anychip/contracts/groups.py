"""The groups that a rank belongs to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, get_args

from anychip.contracts.collectives import Collectives, Reduction, T
from anychip.errors import SettingError

if TYPE_CHECKING:
    import torch

_REDUCTIONS = get_args(Reduction)


def check_reduction(op: str, tensor: torch.Tensor) -> None:
    if op not in _REDUCTIONS:
        raise SettingError(f"Unknown reduction {op!r}. Use one of: {', '.join(_REDUCTIONS)}.")
    if op == "mean" and not tensor.is_floating_point():
        raise SettingError(f"The mean does not fit in a tensor of {tensor.dtype}. Convert it with .float().")


class SingleProcess(Collectives):
    """A group of one rank."""

    rank = 0
    size = 1

    def all_reduce(self, tensor: torch.Tensor, op: Reduction = "sum") -> torch.Tensor:
        check_reduction(op, tensor)
        return tensor

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if tensor.ndim else tensor.unsqueeze(0)

    def all_gather_object(self, value: T) -> list[T]:
        return [value]

    def sum_numbers(self, numbers: Sequence[float]) -> list[float]:
        return list(numbers)

    def broadcast(self, tensor: torch.Tensor, source: int = 0) -> torch.Tensor:
        return tensor

    def barrier(self) -> None:
        pass

    def split(self, members: Sequence[Sequence[int]]) -> Collectives:
        return self


_ALONE = SingleProcess()


@dataclass(frozen=True, kw_only=True)
class Groups:
    """This rank's groups in a mesh of pipeline by data by context by tensor, where the last are neighbours."""

    world: Collectives
    #: The ranks that hold the same part of the model and see different examples.
    data: Collectives
    #: The ranks that see the same examples and hold different shards of each layer.
    tensor: Collectives
    #: The ranks that see the same examples and hold different blocks. A rank's index is its stage.
    pipeline: Collectives = _ALONE
    #: The ranks that hold the same part of the model and see different positions of the same examples.
    context: Collectives = _ALONE
    #: `data` and `context` together, over which gradients are averaged.
    replicas: Collectives = _ALONE

    def __post_init__(self) -> None:
        if self.context.size == 1:
            object.__setattr__(self, "replicas", self.data)
