"""ZeRO-1 by whole parameters: each rank updates some, holds only their state, and broadcasts their new values.

torch's ZeroRedundancyOptimizer partitions in the same way, but builds an optimizer of its own and needs
torch.distributed. This keeps the user's optimizer, so its groups, hooks and scheduler stay attached.
"""

from collections.abc import Callable
from functools import partial

import torch

from anychip.contracts import Collectives, Zero1
from anychip.portable.buckets import in_buckets
from anychip.portable.step_hooks import hooks_outside


class PartitionedOptimizer(Zero1):
    def __init__(self, collectives: Collectives) -> None:
        self._collectives = collectives
        self._holders: dict[torch.Tensor, int] = {}
        self._loads = [0] * collectives.size

    def shard(self, optimizer: torch.optim.Optimizer, local: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._local = local
        self._assign(optimizer)

    def _assign(self, optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
        """Give each new trainable parameter to a rank, unless it is sliced. Returns all that have a holder."""
        trainable = (p for group in optimizer.param_groups for p in group["params"] if p.requires_grad)
        parameters = [parameter for parameter in trainable if not self.reduces(parameter)]
        # Largest first to the least loaded rank, which bounds a rank's load by the mean plus one parameter.
        for parameter in sorted((p for p in parameters if p not in self._holders), key=lambda p: -p.numel()):
            holder = self._holders[parameter] = self._loads.index(min(self._loads))
            self._loads[holder] += parameter.numel()
            if holder != self._collectives.rank:
                optimizer.state.pop(parameter, None)
        return parameters

    def holder(self, parameter: torch.Tensor) -> int | None:
        return self._holders.get(parameter)

    def step(self, optimizer: torch.optim.Optimizer) -> None:
        with hooks_outside(optimizer):
            self._step(optimizer)

    def _step(self, optimizer: torch.optim.Optimizer) -> None:
        # Assigning again takes in parameters that were unfrozen or added since.
        updated = [parameter for parameter in self._assign(optimizer) if parameter.grad is not None]
        group, rank = self._collectives, self._collectives.rank
        # An optimizer skips a parameter without a gradient, and makes no state for it.
        hidden = [(parameter, parameter.grad) for parameter in updated if self._holders[parameter] != rank]
        for parameter, _ in hidden:
            parameter.grad = None
        optimizer.step()
        for parameter, gradient in hidden:
            parameter.grad = gradient
        # The update above differs between ranks, so a lazy device must not run it in the graph that communicates.
        with group.one_graph():
            for holder in range(group.size):
                held = [self._local(parameter) for parameter in updated if self._holders[parameter] == holder]
                in_buckets(held, partial(group.broadcast, source=holder), group.bucket_bytes)
