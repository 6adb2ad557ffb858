"""Sets whether glibc keeps freed memory, which spares page faults, or returns it, which spares memory."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

from anychip.contracts import Processes, Request, Speedup, SpeedupContext

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_KEEPING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: 2**31 - 1}
# Any `mallopt` call ends glibc's dynamic thresholds for good, so restore the values that they would have reached.
_USUAL = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 32 * 2**20, _TRIM_THRESHOLD: 64 * 2**20}
_SMALLEST_RETURNED = 2**17


class KeepMemory(Speedup):
    #: Counts nested runs, since an evaluation may run inside a training.
    _depth = 0

    @contextmanager
    def for_run(self) -> Iterator[None]:
        libc = ctypes.CDLL(None)
        KeepMemory._depth += 1
        for parameter, value in _KEEPING.items():
            libc.mallopt(parameter, value)
        try:
            yield
        finally:
            KeepMemory._depth -= 1
            if not KeepMemory._depth:
                for parameter, value in _USUAL.items():
                    libc.mallopt(parameter, value)
                libc.malloc_trim(0)


def create(context: SpeedupContext) -> Speedup | str:
    if is_short_of_memory(context.request, context.processes):
        return "full sharding needs freed memory returned"
    return why_left_alone() or KeepMemory()


def is_short_of_memory(request: Request, processes: Processes) -> bool:
    return request.fully_shard and processes.size > 1


def return_freed_tensors() -> None:
    """Gathered blocks would fragment the heap, until each rank held several times the whole model."""
    ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, _SMALLEST_RETURNED)


def why_left_alone() -> str | None:
    if platform.libc_ver()[0] != "glibc":
        return "the C library is not glibc"
    tuned = "malloc" in os.environ.get("GLIBC_TUNABLES", "") + os.environ.get("LD_PRELOAD", "")
    if tuned or any(name.startswith(("MALLOC_MMAP_", "MALLOC_TRIM_")) for name in os.environ):
        return "the environment sets up the allocator"
    return None
