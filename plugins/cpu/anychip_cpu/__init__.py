"""The CPU backend. It is an ordinary plugin: it uses nothing that a third party cannot."""

import platform
from functools import partial

from anychip import hookimpl, portable
from anychip.contracts import (
    ArgumentSpec,
    Availability,
    Backend,
    BackendSpec,
    CollectivesOffer,
    ModelParallelOffer,
    OptimizerOffer,
    PrecisionOffer,
    SpeedupOffer,
    Zero1Offer,
)
from anychip_cpu.instructions import half_precision_support
from anychip_cpu.options import CpuOptions

NAME = "cpu"


@hookimpl
def anychip_backends() -> list[BackendSpec]:
    return [
        BackendSpec(
            name=NAME,
            priority=0,
            probe=lambda: Availability(True, f"This machine has a CPU ({platform.machine()})."),
            create="anychip_cpu.backend:CpuBackend",
            options=CpuOptions,
        )
    ]


@hookimpl
def anychip_precisions(backend: Backend) -> list[PrecisionOffer]:
    if backend.name != NAME:
        return []
    return [portable.autocast_offer(name, *half_precision_support(name)) for name in ("bf16", "fp16")]


@hookimpl
def anychip_collectives(backend: Backend) -> list[CollectivesOffer]:
    return [portable.collectives_offer("gloo")] if backend.name == NAME else []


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
    from anychip_cpu import allocator, dropout, products

    offer = partial(SpeedupOffer, default=True, suits_sharding=True)
    return [
        *portable.speedup_offers(default=True, tokens_per_group=96, logits_at_once=2**24, fused_dropout=False),
        offer(name="cheap_dropout", reason="masks are drawn in bulk", create=dropout.create),
        offer(name="blocked_products", reason="large products use oneDNN, or are tiled", create=products.create),
        offer(name="keep_memory", reason="freed memory is used again", create=allocator.create, suits_compiling=True),
    ]


@hookimpl
def anychip_optimizer_kernels(backend: Backend) -> list[OptimizerOffer]:
    return [portable.fused_adamw_offer()] if backend.name == NAME else []


@hookimpl
def anychip_arguments() -> list[ArgumentSpec]:
    return [
        ArgumentSpec(name=name, meaning=lambda wanted: {"backend": NAME} if wanted else {})
        for name in ("use_cpu", "no_cuda")
    ]
