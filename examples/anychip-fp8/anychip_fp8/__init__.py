"""Gives the CPU backend, which is another plugin's, one more precision. It offers no backend of its own."""

from anychip import hookimpl
from anychip.contracts import Backend, Context, Precision, PrecisionOffer


def create(context: Context) -> Precision:
    from anychip_fp8.precision import Fp8  # Late, since it imports torch.

    return Fp8()


@hookimpl
def anychip_precisions(backend: Backend) -> list[PrecisionOffer]:
    if backend.name != "cpu":
        return []
    reason = "linear layers round their inputs and weights to float8_e4m3fn, and multiply in fp32"
    return [PrecisionOffer(name="fp8", support="emulated", reason=reason, create=create)]
