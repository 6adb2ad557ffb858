"""The CPU as a device, with its thread count and its allocator."""

import os

import psutil
import torch

from anychip import portable
from anychip.contracts import Backend, BackendContext, Capabilities, DeviceMemory
from anychip_cpu import allocator
from anychip_cpu.cores import allowed_cores, quota_cores


class CpuBackend(Backend):
    #: The thread count that an earlier runtime set, so that it is not taken for the user's choice.
    _threads_set: int | None = None

    def __init__(self, context: BackendContext) -> None:
        super().__init__(context, torch.device("cpu"), Capabilities(fused_optimizers=True, needs_verification=False))
        self._plan, self._options = context.plan, context.options
        self._local_size = context.processes.local_size
        self._gathers_blocks = allocator.gathers_blocks(context.request, context.processes)

    def activate(self) -> None:
        threads, reason = self._choose_threads()
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)
            CpuBackend._threads_set = threads
        self._plan.record("threads", threads, reason)
        if self._gathers_blocks and allocator.why_left_alone() is None:
            allocator.return_freed_tensors()
            reason = "except while keep_memory is used, since full sharding would fragment glibc's heap"
            self._plan.record("allocator", "returns freed tensors", reason)

    def memory(self) -> DeviceMemory:
        return portable.host_memory(self._local_size)

    def peak_memory(self) -> int:
        return portable.host_peak_memory()

    def is_out_of_memory(self, error: BaseException) -> bool:
        texts = ("can't allocate memory", "not enough memory", "std::bad_alloc", "Cannot allocate memory")
        return isinstance(error, MemoryError) or (
            isinstance(error, RuntimeError) and any(t in str(error) for t in texts)
        )

    def _choose_threads(self) -> tuple[int, str]:
        if self._options.threads is not None:
            return self._options.threads, "chosen by backend_options"
        current = torch.get_num_threads()
        for variable in ("MKL_NUM_THREADS", "OMP_NUM_THREADS"):
            if os.environ.get(variable):
                return current, f"left alone, since {variable} is set"

        allowed, quota, physical = allowed_cores(), quota_cores(), psutil.cpu_count(logical=False)
        # torch keeps no record of set_num_threads, but by itself it arrives at one of these.
        if current not in (allowed, physical, os.cpu_count(), CpuBackend._threads_set):
            return current, "left alone, since torch.set_num_threads was called"

        limits = {
            "physical cores": physical,
            "cores in the affinity mask": allowed,
            "cores of cgroup quota": quota,
        }
        cores, limit = min((count, name) for name, count in limits.items() if count)
        ranks = self._local_size
        return max(1, cores // ranks), f"{cores} {limit}" + (f" for {ranks} processes" if ranks > 1 else "")
