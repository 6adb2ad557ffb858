"""The backend for the GPU in Apple silicon. It offers no collectives, so several processes are refused."""

from dataclasses import dataclass

from anychip import hookimpl, portable
from anychip.contracts import ArgumentSpec, AttentionOffer, Backend, BackendSpec, PrecisionOffer, SpeedupOffer
from anychip_mps import machine

NAME = "mps"


@dataclass(frozen=True, kw_only=True)
class MpsOptions:
    #: Pad lengths to a multiple of this, since each new shape stays in a cache. 1 turns that off.
    length_multiple: int = 16
    #: Clear the caches after a step that leaves more than this fraction of the recommended memory in use.
    clear_cache_above: float = 0.8


@hookimpl
def anychip_backends() -> list[BackendSpec]:
    return [
        BackendSpec(
            name=NAME,
            priority=20,
            probe=machine.probe,
            create="anychip_mps.backend:MpsBackend",
            options=MpsOptions,
            # Without it an operator that MPS lacks raises. torch reads it once, while it is imported.
            environment={"PYTORCH_ENABLE_MPS_FALLBACK": "1"},
        )
    ]


@hookimpl
def anychip_precisions(backend: Backend) -> list[PrecisionOffer]:
    if backend.name != NAME:
        return []
    from anychip_mps.backend import half_precision_support

    return [portable.autocast_offer(name, *half_precision_support(name)) for name in ("bf16", "fp16")]


@hookimpl
def anychip_attention_kernels(backend: Backend) -> list[AttentionOffer]:
    reason = (
        "MPS's fused kernel has ignored dropout, given NaN for masked rows, and in half precision seen future tokens"
    )
    return [portable.plain_attention_offer(reason)] if backend.name == NAME else []


@hookimpl
def anychip_speedups(backend: Backend) -> list[SpeedupOffer]:
    """Offer the speed-ups, off by default: most make new shapes in each step, which fill the caches."""
    return portable.speedup_offers(tokens_per_group=1024, logits_at_once=2**25) if backend.name == NAME else []


@hookimpl
def anychip_arguments() -> list[ArgumentSpec]:
    return [ArgumentSpec(name="use_mps_device", meaning=lambda wanted: {"backend": NAME} if wanted else {})]
