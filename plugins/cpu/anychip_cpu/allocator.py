"""Sets whether glibc keeps freed memory, which spares page faults, or returns it, which spares memory."""

import ctypes
import os
import platform
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from anychip.contracts import Processes, Request, Speedup, SpeedupContext
from anychip.portable import host_memory

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_KEEPING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: 2**31 - 1}
# Any `mallopt` call ends glibc's dynamic thresholds for good, so restore the values that they would have reached.
_USUAL = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 32 * 2**20, _TRIM_THRESHOLD: 64 * 2**20}
_RETURNING = {**_USUAL, _MMAP_THRESHOLD: 2**17, _TRIM_THRESHOLD: 2**17}
#: To keep memory under full sharding, a rank needs room for so many full models.
_ROOM_FOR_FRAGMENTS = 16


class KeepMemory(Speedup):
    #: Counts nested runs, since an evaluation may run inside a training.
    _depth = 0

    def __init__(self, afterwards: Mapping[int, int]) -> None:
        self._afterwards = afterwards

    @contextmanager
    def for_run(self) -> Iterator[None]:
        KeepMemory._depth += 1
        _tune(_KEEPING)
        try:
            yield
        finally:
            KeepMemory._depth -= 1
            if not KeepMemory._depth:
                _tune(self._afterwards)
                ctypes.CDLL(None).malloc_trim(0)


def create(context: SpeedupContext) -> Speedup | str:
    if reason := why_left_alone():
        return reason
    if not gathers_blocks(context.request, context.processes):
        return KeepMemory(afterwards=_USUAL)
    model_bytes = sum(weight.numel() * weight.element_size() for weight in context.model.parameters())
    if _ROOM_FOR_FRAGMENTS * model_bytes > host_memory(context.processes.local_size).total_bytes:
        return f"full sharding needs freed memory returned, unless a rank has room for {_ROOM_FOR_FRAGMENTS} models"
    return KeepMemory(afterwards=_RETURNING)


def gathers_blocks(request: Request, processes: Processes) -> bool:
    return request.fully_shard and processes.size > 1


def return_freed_tensors() -> None:
    """Gathered blocks would fragment the heap, until each rank held several times the whole model."""
    _tune(_RETURNING)


def _tune(settings: Mapping[int, int]) -> None:
    for parameter, value in settings.items():
        ctypes.CDLL(None).mallopt(parameter, value)


def why_left_alone() -> str | None:
    if platform.libc_ver()[0] != "glibc":
        return "the C library is not glibc"
    tuned = "malloc" in os.environ.get("GLIBC_TUNABLES", "") + os.environ.get("LD_PRELOAD", "")
    if tuned or any(name.startswith(("MALLOC_MMAP_", "MALLOC_TRIM_")) for name in os.environ):
        return "the environment sets up the allocator"
    return None
