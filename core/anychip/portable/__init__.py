"""Parts that work on any eager torch device, ready for a plugin to offer.

Importing this loads no torch: each offer imports its implementation when it is chosen.
"""

from contextlib import AbstractContextManager
from typing import Literal

from anychip.contracts import (
    Collectives,
    CollectivesOffer,
    Context,
    ModelParallel,
    ModelParallelOffer,
    Precision,
    PrecisionOffer,
    ShardingContext,
    Support,
    Zero1,
    Zero1Offer,
)
from anychip.portable.device import DeviceModuleBackend

__all__ = [
    "DeviceModuleBackend",
    "autocast_offer",
    "collectives_offer",
    "model_parallel_offer",
    "plain_attention",
    "tensor_parallel_offer",
    "zero_1_offer",
]


def autocast_offer(name: Literal["bf16", "fp16"], support: Support, reason: str) -> PrecisionOffer:
    """Mixed precision through `torch.autocast`, with loss scaling for fp16."""

    def create(context: Context) -> Precision:
        from anychip.portable.autocast import Autocast

        return Autocast(context.backend.device.type, name)

    rank = {"bf16": 20, "fp16": 10}[name]
    return PrecisionOffer(name=name, support=support, reason=reason, create=create, auto_rank=rank)


def collectives_offer(transport: str, *, bind_device: bool = False, exact_integers: bool = True) -> CollectivesOffer:
    """Collectives and DDP through the `torch.distributed` backend named `transport`.

    `bind_device` connects at once, so that faults show early. Without `exact_integers`, integers go by the host.
    """

    def create(context: Context) -> Collectives:
        from anychip.portable.collectives import join_processes

        return join_processes(context, transport, bind_device, exact_integers)

    return CollectivesOffer(name=transport, create=create)


def model_parallel_offer() -> ModelParallelOffer:
    """Tensor parallel on DTensor and full sharding on FSDP2. Needs `collectives_offer`."""

    def create(context: ShardingContext) -> ModelParallel:
        from anychip.portable.model_parallel import DTensorModelParallel

        return DTensorModelParallel(context)

    return ModelParallelOffer(name="DTensor", tensor_parallel=True, fully_shard=True, create=create)


def tensor_parallel_offer() -> ModelParallelOffer:
    """Tensor parallel on plain tensors and any collectives, for a device on which DTensor does not work."""

    def create(context: ShardingContext) -> ModelParallel:
        from anychip.portable.sliced import SlicedModelParallel

        return SlicedModelParallel(context)

    return ModelParallelOffer(name="plain slices", tensor_parallel=True, fully_shard=False, create=create)


def plain_attention() -> AbstractContextManager[object]:
    """A context in which attention is computed from matrix products, for a device whose fused kernel has faults."""
    from anychip.portable.attention import replacing_fused_attention

    return replacing_fused_attention()


def zero_1_offer() -> Zero1Offer:
    """Optimizer-state sharding by whole parameters, over any collectives."""

    def create(context: ShardingContext) -> Zero1:
        from anychip.portable.zero_1 import PartitionedOptimizer

        return PartitionedOptimizer(context.groups.data)

    return Zero1Offer(name="whole parameters", create=create)
