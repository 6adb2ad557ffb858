"""The backend for a device that torch knows and no other plugin claims, under the name of its device type."""

from functools import partial

from anychip import hookimpl, portable
from anychip.contracts import (
    Backend,
    BackendSpec,
    CollectivesOffer,
    ModelParallelOffer,
    PrecisionOffer,
    SpeedupOffer,
    Zero1Offer,
)
from anychip_accelerator import machine


class Served:
    """Marks this plugin's backends, whose names a vendor's plugin may have too."""

    #: The `torch.distributed` backend for the device's tensors, if it has one.
    transport: str | None


@hookimpl
def anychip_backends() -> list[BackendSpec]:
    create = "anychip_accelerator.backend:AcceleratorBackend"
    return [
        BackendSpec(name=name, priority=1, last_resort=True, probe=partial(machine.probe, name), create=create)
        for name in machine.device_types()
    ]


@hookimpl
def anychip_precisions(backend: Backend) -> list[PrecisionOffer]:
    if not isinstance(backend, Served):
        return []
    from anychip_accelerator.backend import half_precision_support

    return [portable.autocast_offer(name, *half_precision_support(name, backend.name)) for name in ("bf16", "fp16")]


@hookimpl
def anychip_collectives(backend: Backend) -> list[CollectivesOffer]:
    if not isinstance(backend, Served):
        return []
    return [portable.collectives_offer(backend.transport) if backend.transport else portable.host_collectives_offer()]


@hookimpl
def anychip_model_parallel(backend: Backend) -> list[ModelParallelOffer]:
    if not isinstance(backend, Served):
        return []
    return [portable.model_parallel_offer() if backend.transport else portable.tensor_parallel_offer()]


@hookimpl
def anychip_zero_1(backend: Backend) -> list[Zero1Offer]:
    return [portable.zero_1_offer()] if isinstance(backend, Served) else []


@hookimpl
def anychip_speedups(backend: Backend) -> list[SpeedupOffer]:
    return portable.speedup_offers() if isinstance(backend, Served) else []
