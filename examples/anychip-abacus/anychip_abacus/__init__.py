"""A backend for a device that anychip has never heard of. `emulation` plays the vendor's extension of torch."""

from importlib import import_module

from anychip import hookimpl, portable
from anychip.contracts import Availability, BackendSpec, Capabilities

NAME = "abacus"


class AbacusBackend(portable.DeviceModuleBackend):
    out_of_memory_texts = ("abacus has no room",)

    def __init__(self, context):
        import_module("anychip_abacus.emulation")  # Late, as is torch, so that listing backends stays quick.
        super().__init__(context, import_module("torch").device(NAME, 0), Capabilities())


def probe():
    return Availability(True, "It is emulated in Python, so every machine has one.")


@hookimpl
def anychip_backends():
    # Below the CPU's priority, so it is used only when it is asked for.
    return [BackendSpec(name=NAME, priority=-1, probe=probe, create=AbacusBackend)]


@hookimpl
def anychip_precisions(backend):
    return [portable.autocast_offer("bf16", "emulated", "the host computes it")] if backend.name == NAME else []


@hookimpl
def anychip_collectives(backend):
    return [portable.host_collectives_offer()] if backend.name == NAME else []


@hookimpl
def anychip_zero_1(backend):
    return [portable.zero_1_offer()] if backend.name == NAME else []


@hookimpl
def anychip_model_parallel(backend):
    return [portable.tensor_parallel_offer()] if backend.name == NAME else []
