"""One rank's device, driven only through what torch asks of every device module."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist

from anychip import AnychipError
from anychip.contracts import BackendContext, Support
from anychip.portable import DeviceModuleBackend
from anychip_accelerator import Served, machine

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class AcceleratorBackend(DeviceModuleBackend, Served):
    out_of_memory_texts = ("out of memory",)

    def __init__(self, context: BackendContext) -> None:
        self._plan, name = context.plan, context.spec.name
        if name in machine.PACKAGES:
            import_module(machine.PACKAGES[name])
        module = getattr(torch, name, None)
        if module is None or not module.is_available():
            raise RuntimeError(f"torch finds no {name} device. If there is one, check its driver")
        # Gaudi's library gives each rank its card, as device 0, and registers its transport only on request.
        self._is_assigned = name == "hpu"
        if self._is_assigned and context.processes.size > 1:
            import_module("habana_frameworks.torch.distributed.hccl")
        index = module.current_device() if self._is_assigned else _index(context, module.device_count())
        super().__init__(context, torch.device(name, index))
        self.transport = _default_transport(name)

    def activate(self) -> None:
        if not self._is_assigned:
            getattr(self.module, "set_device", torch.accelerator.set_device_index)(self.device)
        # A device on which nothing runs must not pass for one that only lacks the two features below.
        torch.ones(1, device=self.device).add(1).cpu()
        float64, fused = self._tried("float64", self._float64), self._tried("fused optimizers", self._fused_step)
        self.capabilities = replace(self.capabilities, float64=float64, fused_optimizers=fused)

    def _tried(self, feature: str, works: Callable[[], bool]) -> bool:
        try:
            found = works()
        except (RuntimeError, TypeError):
            found = False
        self._plan.record(f"{feature} on {self.name}", "yes" if found else "no", "tried on one number")
        return found

    def _float64(self) -> bool:
        """Some devices take the type, and compute in float32."""
        return torch.ones(1, dtype=torch.float64, device=self.device).add(2**-40).item() > 1

    def _fused_step(self) -> bool:
        weight = torch.ones(1, device=self.device)
        weight.grad = torch.ones_like(weight)
        torch.optim.AdamW([weight], fused=True).step()
        return weight.item() < 1

    def rng_state(self) -> Any:
        return super().rng_state() if hasattr(self.module, "get_rng_state") else None


def _index(context: BackendContext, count: int) -> int:
    processes = context.processes
    if 1 < count < processes.local_size:
        raise AnychipError(
            f"{processes.local_size} processes run on this machine, but only {count} {context.spec.name} devices are "
            f"visible. Start one for each device: torchrun --nproc-per-node {count}."
        )
    # A scheduler may show each process only its own device.
    return processes.local_rank if count > 1 else 0


def _default_transport(device_type: str) -> str | None:
    transport = dist.Backend.default_device_backend_map.get(device_type) if dist.is_available() else None
    # torch's "fake" transport sends nothing, and gloo takes few devices' tensors.
    return transport if transport not in (None, "fake", "gloo") and dist.is_backend_available(transport) else None


def half_precision_support(precision: str, device_type: str) -> tuple[Support, str]:
    """Ask the device's module. Given a type that it lacks, autocast only warns and computes in fp32."""
    module, dtype = getattr(torch, device_type), _DTYPES[precision]
    if hasattr(module, "get_amp_supported_dtype"):
        casts = dtype in module.get_amp_supported_dtype()
    else:  # Only torch's own device types may leave that out.
        casts = device_type != torch._C._get_privateuse1_backend_name()
    if not (casts and torch.amp.is_autocast_available(device_type)):
        return "unsupported", f"torch has no {precision} autocast for {device_type}"
    if precision == "bf16" and (is_supported := getattr(module, "is_bf16_supported", None)):
        if not is_supported():
            return "unsupported", f"torch.{device_type} says that the device lacks it"
        if "including_emulation" in inspect.signature(is_supported).parameters and not is_supported(False):
            return "emulated", f"torch.{device_type} says that the device emulates it"
    return "native", f"torch autocasts to it on {device_type}"
