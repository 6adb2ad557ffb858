"""The GPU of one rank."""

import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from anychip import AnychipError, AnychipWarning
from anychip.contracts import BackendContext, Capabilities, Support
from anychip.portable import DeviceModuleBackend


class CudaBackend(DeviceModuleBackend):
    out_of_memory_texts = ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_ALLOC_FAILED")

    def __init__(self, context: BackendContext) -> None:
        self._plan, self._options = context.plan, context.options
        processes, chosen = context.processes, context.options.device_index
        if not (count := torch.cuda.device_count()) or not torch.cuda.is_available():
            raise RuntimeError("torch cannot use the GPU. Check with nvidia-smi or rocm-smi that the driver suits it")
        # A scheduler may show each process only its own GPU.
        index = chosen if chosen is not None else processes.local_rank if count > 1 else 0
        if chosen is None and 1 < count < processes.local_size:
            raise AnychipError(
                f"{processes.local_size} processes run on this machine, but only {count} GPUs are visible. "
                f"Start one for each GPU: torchrun --nproc-per-node {count}."
            )
        if not 0 <= index < count:
            raise AnychipError(f"The backend option device_index is {index}. The visible GPUs are 0 to {count - 1}.")
        device = torch.device("cuda", index)
        _require_kernels(device)
        if context.options.tf32 and not _is_ampere_or_later(device):
            raise AnychipError(
                f"tf32 needs a GPU from Ampere on, not {torch.cuda.get_device_name(device)}. Turn it off."
            )
        capabilities = Capabilities(
            fused_optimizers=True,
            pinned_memory=True,
            non_blocking_copies=True,
            needs_verification=False,
            stock_devices=count if processes.size == 1 and chosen is None else 1,
        )
        super().__init__(context, device, capabilities)

    def activate(self) -> None:
        plan, tf32 = self._plan, self._options.tf32
        torch.cuda.set_device(self.device)
        _allow_tf32(tf32)
        plan.record("GPU", torch.cuda.get_device_name(self.device), f"visible GPU {self.device.index}")
        plan.record("tf32", tf32, "as asked" if tf32 else "off, so that fp32 gives what it does on other devices")
        if (count := self.capabilities.stock_devices) > 1:
            script = Path(sys.argv[0]).name if sys.argv[0].endswith(".py") else "your_script.py"
            advice = (
                f"One process uses one of the {count} GPUs, and accumulates so that a step keeps its batch size. "
                f"To use them all: torchrun --nproc-per-node {count} {script}, or anychip train --nproc {count}."
            )
            plan.record("idle GPUs", count - 1, advice)
            warnings.warn(advice, AnychipWarning, stacklevel=2)

    def set_rng_state(self, state: Any) -> None:
        """Restore the generator, also from the list of all GPUs' states that a distributed stock Trainer saves."""
        super().set_rng_state(state[(self.device.index or 0) % len(state)] if isinstance(state, list) else state)

    @contextmanager
    def exact(self) -> Iterator[None]:
        _allow_tf32(False)
        try:
            yield
        finally:
            _allow_tf32(self._options.tf32)


def _allow_tf32(allowed: bool) -> None:
    """Switch TF32 by torch's older flags, which set the newer too. Setting only the newer makes the older raise."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # transformers sets this one, for torch_compile too, and cuDNN would go on following it.
        torch.backends.fp32_precision = "none"  # type: ignore[attr-defined]
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed


def _is_ampere_or_later(device: torch.device) -> bool:
    return bool(torch.version.hip) or torch.cuda.get_device_capability(device) >= (8, 0)


def _require_kernels(device: torch.device) -> None:
    """Refuse a GPU that this torch was not built for. torch itself only warns, and fails at the first kernel."""
    built = [re.fullmatch(r"(sm|compute)_(\d+)(\d)[a-z]?", name) for name in torch.cuda.get_arch_list()]
    targets = [(found[1], (int(found[2]), int(found[3]))) for found in built if found]
    capability = torch.cuda.get_device_capability(device)
    # Machine code runs on later GPUs of its generation; intermediate code on all later ones.
    fits = any(target <= capability and (kind == "compute" or target[0] == capability[0]) for kind, target in targets)
    if targets and not fits:
        raise RuntimeError(
            f"this build of torch has no kernels for {torch.cuda.get_device_name(device)} (capability "
            f"{capability[0]}.{capability[1]}). Install one that has, from https://pytorch.org/get-started/locally/"
        )


def half_precision_support(precision: str, device: torch.device) -> tuple[Support, str]:
    """Tell native from emulated. `torch.cuda.is_bf16_supported()` counts emulation, and asks only the current GPU."""
    name = torch.cuda.get_device_name(device)
    if precision == "bf16":
        native = _is_ampere_or_later(device)
    else:
        native = bool(torch.version.hip) or torch.cuda.get_device_capability(device) >= (7, 0)
    return ("native", f"{name} computes in it") if native else ("emulated", f"{name} is too old to gain from it")
