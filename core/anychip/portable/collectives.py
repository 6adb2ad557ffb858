"""Collectives and data parallel on torch.distributed, and the same calls for a single process."""

from __future__ import annotations

import atexit
from collections.abc import Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from anychip.contracts import Collectives, Context, DataParallel, DataParallelOptions, Reduction
from anychip.errors import BackendError, SettingError, describe

T = TypeVar("T")

_OPERATIONS = {"sum": "SUM", "mean": "SUM", "max": "MAX", "min": "MIN"}


def _check(op: str, tensor: torch.Tensor) -> None:
    if op not in _OPERATIONS:
        raise SettingError(f"Unknown reduction {op!r}. Use one of: {', '.join(_OPERATIONS)}.")
    if op == "mean" and not tensor.is_floating_point():
        raise SettingError(f"The mean does not fit in a tensor of {tensor.dtype}. Convert it with .float().")


class SingleProcess(Collectives):
    rank = 0
    size = 1

    def all_reduce(self, tensor: torch.Tensor, op: Reduction = "sum") -> torch.Tensor:
        _check(op, tensor)
        return tensor

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        return torch.atleast_1d(tensor)  # type: ignore[no-any-return]

    def all_gather_object(self, value: T) -> list[T]:
        return [value]

    def broadcast(self, tensor: torch.Tensor, source: int = 0) -> torch.Tensor:
        return tensor

    def barrier(self) -> None:
        pass

    def split(self, members: Sequence[Sequence[int]]) -> Collectives:
        return self


class TorchCollectives(Collectives):
    def __init__(self, group: Any, timeout: timedelta) -> None:
        self._group = group
        self._timeout = timeout
        self.rank = dist.get_rank(group)
        self.size = dist.get_world_size(group)

    def all_reduce(self, tensor: torch.Tensor, op: Reduction = "sum") -> torch.Tensor:
        _check(op, tensor)
        dense = tensor.detach().contiguous()
        dist.all_reduce(dense, getattr(dist.ReduceOp, _OPERATIONS[op]), group=self._group)
        # Not every transport can average.
        return _copy_back(tensor, dense.div_(self.size) if op == "mean" else dense)

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = torch.atleast_1d(tensor.detach())
        lengths = [int(length) for length in self._gather_even(torch.tensor([len(tensor)], device=tensor.device))]
        padded = tensor.new_zeros((max(lengths), *tensor.shape[1:]))
        padded[: len(tensor)] = tensor
        return torch.cat([part[:length] for part, length in zip(self._gather_even(padded), lengths, strict=True)])

    def _gather_even(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        parts = [torch.empty_like(tensor) for _ in range(self.size)]
        dist.all_gather(parts, tensor, group=self._group)
        return parts

    def all_gather_object(self, value: T) -> list[T]:
        values = [value] * self.size
        dist.all_gather_object(values, value, group=self._group)
        return values

    def broadcast(self, tensor: torch.Tensor, source: int = 0) -> torch.Tensor:
        dense = tensor.detach().contiguous()
        dist.broadcast(dense, group=self._group, group_src=source)
        return _copy_back(tensor, dense)

    def broadcast_object(self, value: T, source: int = 0) -> T:
        values = [value]
        dist.broadcast_object_list(values, group=self._group, group_src=source)
        return values[0]

    def barrier(self) -> None:
        dist.barrier(group=self._group)

    def split(self, members: Sequence[Sequence[int]]) -> Collectives:
        group = _subgroup(self._group, tuple(tuple(ranks) for ranks in members), self._timeout)
        return TorchCollectives(group, self._timeout)

    def data_parallel(self, model: torch.nn.Module, options: DataParallelOptions) -> DataParallel:
        return _Ddp(model, self._group, options)


def _copy_back(tensor: torch.Tensor, dense: torch.Tensor) -> torch.Tensor:
    if not tensor.is_contiguous():
        tensor.detach().copy_(dense)
    return tensor


@cache
def _subgroup(parent: Any, members: tuple[tuple[int, ...], ...], timeout: timedelta) -> Any:
    """Groups are never freed, so runtimes with the same layout share them."""
    ranks = [[dist.get_global_rank(parent, rank) for rank in group] for group in members]
    return dist.new_subgroups_by_enumeration(ranks, timeout=timeout)[0]


class _Ddp(DataParallel):
    def __init__(self, model: torch.nn.Module, group: Any, options: DataParallelOptions) -> None:
        # Given only on request: newer releases of torch warn about this keyword.
        buffers: dict[str, Any] = {"broadcast_buffers": False} if options.broadcast_buffers is False else {}
        self._ddp = self.module = DistributedDataParallel(
            model,
            process_group=group,
            init_sync=False,  # The runtime has already made the weights equal.
            find_unused_parameters=options.find_unused_parameters is not False and not options.static_graph,
            bucket_cap_mb=options.bucket_megabytes,
            static_graph=bool(options.static_graph),
            gradient_as_bucket_view=True,
            **buffers,
        )

    def no_sync(self) -> AbstractContextManager[object]:
        return self._ddp.no_sync()


def join_processes(context: Context, transport: str) -> TorchCollectives:
    timeout = timedelta(seconds=context.request.timeout_seconds)
    processes = context.processes
    if dist.is_initialized():
        context.plan.record("collectives", str(dist.get_backend()), "adopted the existing process group")
    else:
        try:
            dist.init_process_group(transport, rank=processes.rank, world_size=processes.size, timeout=timeout)
        except (RuntimeError, ValueError) as error:
            raise BackendError(
                f"Process {processes.rank} of {processes.size} could not reach the others ({describe(error)}). "
                "Start the job with torchrun, or unset WORLD_SIZE to run alone."
            ) from error
        atexit.register(_leave)
        context.plan.record("collectives", transport, f"offered for the {context.backend.name} backend")
    return TorchCollectives(dist.group.WORLD, timeout)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
