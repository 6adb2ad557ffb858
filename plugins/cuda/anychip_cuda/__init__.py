"""The backend for NVIDIA's GPUs and, through ROCm builds of torch, AMD's."""

import sys
from dataclasses import dataclass, replace

from anychip import hookimpl, portable
from anychip.contracts import (
    ArgumentSpec,
    Backend,
    BackendSpec,
    Capabilities,
    CollectivesOffer,
    Context,
    MachineSpec,
    ModelParallelOffer,
    OptimizerOffer,
    Precision,
    PrecisionOffer,
    SpeedupOffer,
    Zero1Offer,
)
from anychip_cuda import machine

NAME = "cuda"
#: Each instance's GPUs and their GiB, from https://docs.aws.amazon.com/ec2/latest/instancetypes/ac.html
_INSTANCES = {
    "p5.48xlarge": (8, 80),
    "p5en.48xlarge": (8, 141),
    "p4d.24xlarge": (8, 40),
    "p4de.24xlarge": (8, 80),
    "p5.4xlarge": (1, 80),
    "g6e.xlarge": (1, 44),
    "g6.xlarge": (1, 22),
}


@dataclass(frozen=True, kw_only=True)
class CudaOptions:
    #: Let fp32 products round their inputs to 10 bits, which is faster from Ampere on.
    tf32: bool = False
    #: The GPU to use, among the visible ones. By default, the process's local rank.
    device_index: int | None = None


@hookimpl
def anychip_backends() -> list[BackendSpec]:
    create = "anychip_cuda.backend:CudaBackend"
    return [BackendSpec(name=NAME, priority=30, probe=machine.probe, create=create, options=CudaOptions)]


@hookimpl
def anychip_machines() -> list[MachineSpec]:
    fused = Capabilities(fused_optimizers=True)
    return [
        MachineSpec(
            name=name, backend=NAME, devices=gpus, device_bytes=size * 2**30, capabilities=fused, fused_attention=True
        )
        for name, (gpus, size) in _INSTANCES.items()
    ]


@hookimpl
def anychip_precisions(backend: Backend) -> list[PrecisionOffer]:
    if backend.name != NAME:
        return []
    from anychip_cuda.backend import fp8_support, half_precision_support

    half = [portable.autocast_offer(name, *half_precision_support(name, backend.device)) for name in ("bf16", "fp16")]
    support, reason = fp8_support(backend.device)
    return [*half, PrecisionOffer(name="fp8", support=support, reason=reason, create=_fp8)]


def _fp8(context: Context) -> Precision:
    from anychip_cuda.fp8 import Fp8

    return Fp8(context)


@hookimpl
def anychip_collectives(backend: Backend) -> list[CollectivesOffer]:
    if backend.name != NAME:
        return []
    # Windows has no NCCL. Elsewhere gloo is there for whoever asks for it.
    nccl = [] if sys.platform == "win32" else [portable.collectives_offer("nccl", bind_device=True)]
    return [*nccl, replace(portable.collectives_offer("gloo"), priority=-1)]


@hookimpl
def anychip_model_parallel(backend: Backend) -> list[ModelParallelOffer]:
    return [portable.model_parallel_offer()] if backend.name == NAME else []


@hookimpl
def anychip_zero_1(backend: Backend) -> list[Zero1Offer]:
    return [portable.zero_1_offer()] if backend.name == NAME else []


@hookimpl
def anychip_speedups(backend: Backend) -> list[SpeedupOffer]:
    if backend.name != NAME:
        return []
    from anychip_cuda import packed_attention

    return portable.speedup_offers(packed_attention=packed_attention.attend)


@hookimpl
def anychip_optimizer_kernels(backend: Backend) -> list[OptimizerOffer]:
    return [portable.fused_adamw_offer()] if backend.name == NAME else []


@hookimpl
def anychip_arguments() -> list[ArgumentSpec]:
    return [ArgumentSpec(name="tf32", meaning=lambda wanted: {"backend_options": {"tf32": True}} if wanted else {})]
