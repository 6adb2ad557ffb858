"""FSDP2's two collectives over gloo, as direct exchanges between the ranks.

gloo's own all-gather copies all its data twice, and its reduce-scatter is an all-reduce of a copy.
"""

import math
from collections.abc import Sequence

import numpy
import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, ReduceOp
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_api import AllGather, Comm, ReduceScatter

# Ranks that are out of step must not take weights for gradients.
_WEIGHTS, _GRADIENTS = 1, 2


def exchange_directly(unit: FSDPModule) -> None:
    """Give these collectives to a unit whose shards are on the host."""
    unit.set_custom_all_gather(_DirectAllGather())
    unit.set_custom_reduce_scatter(_DirectReduceScatter())


class _HostBuffers(Comm):
    def allocate(self, size: Sequence[int | torch.SymInt], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        # Unlike torch's aligned buffers, NumPy's reuse the memory of a freed one of equal size, and ask for huge pages.
        memory = torch.from_numpy(numpy.empty(math.prod(map(int, size)) * dtype.itemsize, numpy.uint8))
        return torch.empty(0, dtype=dtype, device=device).set_(memory.untyped_storage()).view(size)


class _DirectAllGather(_HostBuffers, AllGather):
    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: ProcessGroup, async_op: bool = False
    ) -> None:
        """`input_tensor` is this rank's part of `output_tensor`."""
        shards = output_tensor.view(group.size(), len(input_tensor))
        for receiver, sender in _partners(group):
            _exchange(group, input_tensor, receiver, shards[sender], sender, _WEIGHTS)


class _DirectReduceScatter(_HostBuffers, ReduceScatter):
    def __call__(
        self,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: ProcessGroup,
        op: ReduceOp | ReduceOp.RedOpType,
        async_op: bool = False,
    ) -> None:
        """This overwrites `input_tensor`, which FSDP2 has made for the one call. `op` is the sum or the average."""
        shards = input_tensor.view(group.size(), len(output_tensor))
        total = shards[group.rank()]
        for receiver, sender in _partners(group):
            _exchange(group, shards[receiver], receiver, output_tensor, sender, _GRADIENTS)
            total += output_tensor
        torch.div(total, group.size() if op == ReduceOp.AVG else 1, out=output_tensor)


def _partners(group: ProcessGroup) -> list[tuple[int, int]]:
    """For each round, the rank to send to and the rank to receive from."""
    rank, size = group.rank(), group.size()
    return [((rank + distance) % size, (rank - distance) % size) for distance in range(1, size)]


def _exchange(
    group: ProcessGroup, sent: torch.Tensor, receiver: int, received: torch.Tensor, sender: int, tag: int
) -> None:
    for work in dist.batch_isend_irecv(
        [
            dist.P2POp(dist.irecv, received, group=group, tag=tag, group_peer=sender),
            dist.P2POp(dist.isend, sent, group=group, tag=tag, group_peer=receiver),
        ]
    ):
        work.wait()
