"""The argument names of Apple's GPUs. This release has no MPS backend, so asking for one is refused."""

from anychip import hookimpl
from anychip.contracts import ArgumentSpec


@hookimpl
def anychip_arguments() -> list[ArgumentSpec]:
    return [ArgumentSpec(name="use_mps_device", meaning=lambda wanted: {"backend": "mps"} if wanted else {})]
