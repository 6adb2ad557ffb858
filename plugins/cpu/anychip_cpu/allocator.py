"""Has glibc keep freed memory. It would hand each large tensor back to the system, and fault it in again next step."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

from anychip.contracts import Speedup, SpeedupContext

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_KEEPING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: 2**31 - 1}
# Any setting ends glibc's own adjustment of the thresholds. These are where that leaves them once tensors are freed.
_USUAL = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 32 * 2**20, _TRIM_THRESHOLD: 64 * 2**20}


class KeepMemory(Speedup):
    #: An evaluation may run inside a training.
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
    if platform.libc_ver()[0] != "glibc":
        return "the C library is not glibc"
    tuned = "malloc" in os.environ.get("GLIBC_TUNABLES", "") + os.environ.get("LD_PRELOAD", "")
    if tuned or any(name.startswith(("MALLOC_MMAP_", "MALLOC_TRIM_")) for name in os.environ):
        return "the environment sets up the allocator"
    return KeepMemory()
