"""Apple's GPU, with workarounds for its known wrong results."""

from contextlib import AbstractContextManager, nullcontext

import torch

from anychip import AnychipError, portable
from anychip.contracts import BackendContext, Capabilities, Support
from anychip_mps import machine

_CAUSAL_MASK_FAULT = "before torch 2.13, causal attention in half precision sees future tokens on MPS"


def _half_precision_is_wrong() -> bool:
    return torch.__version__ < "2.13"


class MpsBackend(portable.DeviceModuleBackend):
    out_of_memory_texts = ("MPS backend out of memory", "Invalid buffer size")

    def __init__(self, context: BackendContext) -> None:
        self._plan, self._options = context.plan, context.options
        if context.processes.size > 1:
            raise AnychipError(
                f"{context.processes.size} processes were started, but MPS runs in one: its collectives can silently "
                "do nothing. Run one process, or set ANYCHIP_BACKEND=cpu."
            )
        if context.options.length_multiple < 1:
            raise AnychipError(
                f"The backend option length_multiple is {context.options.length_multiple}. Give 1 or more."
            )
        if not torch.backends.mps.is_built():
            raise RuntimeError("this torch was built without MPS. Install the one for macOS on arm64")
        if not torch.backends.mps.is_available():
            raise RuntimeError("torch finds no Metal device, as in most virtual machines")
        # Fused optimizers have ignored overflow, and copies that do not wait have corrupted data: all stay off.
        capabilities = Capabilities(float64=False, length_multiple=context.options.length_multiple)
        super().__init__(context, torch.device("mps", 0), capabilities)
        # A virtual machine can report a GPU on which nothing runs.
        if self.move(torch.ones(2)).add(1).sum().item() != 4:
            raise RuntimeError("the GPU got a simple sum wrong")

    def activate(self) -> None:
        # Without these two, activation checkpointing draws other dropout masks when it recomputes.
        for name, value in {"_initialized": True, "device": nullcontext}.items():
            vars(self.module).setdefault(name, value)
        self._plan.record(
            "attention", "plain operations", "MPS's fused kernel has ignored dropout and given NaN for masked rows"
        )

    def running(self, model: torch.nn.Module) -> AbstractContextManager[object]:
        return portable.plain_attention()

    def place(self, model: torch.nn.Module) -> None:
        for name, weight in model.named_parameters():
            if weight.dtype in (torch.float16, torch.bfloat16) and _half_precision_is_wrong():
                raise AnychipError(
                    f"{name!r} is in {weight.dtype}, and {_CAUSAL_MASK_FAULT}. Load the model with "
                    "dtype=torch.float32, or upgrade torch."
                )
            # Adam's in-place update has silently left other layouts as they were.
            weight.data = weight.data.contiguous()
        super().place(model)

    def end_step(self) -> None:
        limit = self._options.clear_cache_above * torch.mps.recommended_max_memory()
        if torch.mps.driver_allocated_memory() > limit:
            torch.mps.empty_cache()


def half_precision_support(precision: str) -> tuple[Support, str]:
    if _half_precision_is_wrong():
        return "unsupported", f"{_CAUSAL_MASK_FAULT}; upgrade torch"
    # The chips whose GPU has bf16 are those whose CPU has: M2 and later.
    if precision == "bf16" and machine.sysctl("hw.optional.arm.FEAT_BF16") != "1":
        return "emulated", "this chip has no bf16 of its own"
    return "native", "the GPU computes in it"
