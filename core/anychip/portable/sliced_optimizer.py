"""ZeRO-1 in even slices: reduce-scatter the gradients, update this rank's slice of each parameter, all-gather."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import optim

from anychip.contracts import ShardingContext
from anychip.portable.even_slices import average_slices, from_slices, gather_slices, own_slice
from anychip.portable.per_element import is_per_element
from anychip.portable.stand_ins import updating_instead
from anychip.portable.zero_1 import PartitionedOptimizer

#: They update each element from its own gradient and state. A subclass may not.
_ELEMENT_WISE = (
    optim.SGD,
    optim.Adam,
    optim.AdamW,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
    optim.Adagrad,
    optim.Adadelta,
    optim.RMSprop,
    optim.Rprop,
    optim.ASGD,
)


class SlicedOptimizer(PartitionedOptimizer):
    """Slices the parameters that it can, and partitions the others whole. A slice's state is under its parameter."""

    def __init__(self, context: ShardingContext) -> None:
        super().__init__(context.groups.data)
        self._plan, self._is_lazy = context.plan, context.backend.capabilities.lazy

    def shard(self, optimizer: optim.Optimizer, local: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._obstacle = self._why_not_sliced(optimizer)
        super().shard(optimizer, local)
        for parameter in filter(self.reduces, list(optimizer.state)):
            self._slice_state(optimizer, parameter)
        if self._obstacle:
            self._plan.record("optimizer state", "whole parameters", f"each is on one rank, since {self._obstacle}")
        else:
            self._plan.record("optimizer state", "even slices", "each rank updates its slice of every parameter")

    def _why_not_sliced(self, optimizer: optim.Optimizer) -> str | None:
        if self._is_lazy:
            return "a lazy device would compile other slices for each rank"
        if type(optimizer) not in _ELEMENT_WISE:
            return f"{type(optimizer).__name__} is not one of torch's element-wise optimizers"
        return None

    def reduces(self, parameter: torch.Tensor) -> bool:
        if self._obstacle:
            return False
        # A scalar's state could not be told from a count of steps, and a quantised weight has no elements to slice.
        is_plain = parameter.is_floating_point() and not hasattr(self._local(parameter), "__tensor_flatten__")
        return is_plain and parameter.ndim > 0

    def reduce_gradients(self, parameters: Sequence[torch.Tensor]) -> None:
        average_slices(map(self._contiguous_gradient, parameters), self._collectives)

    def gradient_slice(self, parameter: torch.Tensor) -> torch.Tensor:
        return own_slice(self._contiguous_gradient(parameter), self._collectives)

    def _contiguous_gradient(self, parameter: torch.Tensor) -> torch.Tensor:
        """Return this rank's shard of the gradient, which is first replaced if it is sparse or has other strides."""
        gradient = self._local(torch.as_tensor(parameter.grad))
        if gradient.is_sparse or not gradient.is_contiguous():
            parameter.grad = torch.empty_like(parameter, memory_format=torch.contiguous_format)
            return self._local(parameter.grad).copy_(gradient.to_dense())
        return gradient

    def _step(self, optimizer: optim.Optimizer) -> None:
        parameters = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        shards = {parameter: self._local(parameter) for parameter in filter(self.reduces, parameters)}
        slices = {parameter: own_slice(shard, self._collectives) for parameter, shard in shards.items()}
        for parameter, own in slices.items():
            own.grad = self.gradient_slice(parameter)
            self._slice_state(optimizer, parameter)  # The user may have loaded a full state dict.
        with updating_instead(optimizer, slices):
            super()._step(optimizer)
        gather_slices({shards[parameter]: own for parameter, own in slices.items()}, self._collectives)

    def _slice_state(self, optimizer: optim.Optimizer, parameter: torch.Tensor) -> None:
        state = optimizer.state[parameter]
        state.update(self.scatter_state(parameter, state))

    def scatter_state(self, parameter: torch.Tensor, state: Mapping[str, Any]) -> dict[str, Any]:
        if not self.reduces(parameter):
            return dict(state)
        return {
            key: own_slice(self._local(value).to_dense(), self._collectives).clone()
            if self._is_unsliced(value, parameter)
            else value
            for key, value in state.items()
        }

    def _is_unsliced(self, value: object, parameter: torch.Tensor) -> bool:
        return is_per_element(value) and self._local(value).shape == self._local(parameter).shape

    def gather_state(self, parameter: torch.Tensor, state: Mapping[str, Any], keep: bool) -> dict[str, Any]:
        if not self.reduces(parameter):
            return dict(state)
        gathered = self.scatter_state(parameter, state)
        for key, own in gathered.items():
            if is_per_element(own):
                full = from_slices(own.to(parameter.device), self._local(parameter), self._collectives)
                if keep:  # On the host, so that the device holds one full tensor at a time.
                    gathered[key] = torch.empty_like(parameter, dtype=own.dtype, device="cpu")
                    self._local(gathered[key]).copy_(full)
        return gathered if keep else {}
