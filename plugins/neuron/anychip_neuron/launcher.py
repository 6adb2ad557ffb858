"""Finds the ranks of `torch_xla.launch`, which sets none of torchrun's variables."""

import os
import sys

from anychip import AnychipError
from anychip.contracts import Processes


def launched_processes() -> Processes | None:
    """Describe this process if `torch_xla.launch` or `xmp.spawn` started it as one of several."""
    if "PJRT_LOCAL_PROCESS_RANK" not in os.environ or "TORCHELASTIC_RUN_ID" in os.environ:
        return None
    rank = local_rank = int(os.environ["PJRT_LOCAL_PROCESS_RANK"])
    size = local_size = int(os.environ.get("PJRT_LOCAL_PROCESS_COUNT", 1))
    # Only the runtime knows of other hosts. On its CPU device it knows of no other process.
    xla = sys.modules.get("torch_xla")
    if xla and xla._XLAC._xla_runtime_is_initialized() and xla.runtime.world_size() > 1:
        if (threads := xla.runtime.addressable_device_count()) > 1:
            raise AnychipError(
                f"torch_xla.launch runs {threads} devices as threads of one process, and each rank needs a process "
                "of its own. Pass debug_single_process=True to train on one device."
            )
        rank, size = xla.runtime.global_ordinal(), xla.runtime.world_size()
    if size == 1:
        return None
    if size == local_size:  # The launcher is their parent, and tells this job from others on the machine.
        os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
        os.environ.setdefault("MASTER_PORT", str(10000 + os.getppid() % 10000))
    return Processes(rank=rank, size=size, local_rank=local_rank, local_size=local_size)
