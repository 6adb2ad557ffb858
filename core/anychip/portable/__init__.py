"""Implementations of the contracts that work on any eager torch device, ready for a plugin to offer.

Importing this loads no torch: each offer imports its implementation when it is chosen.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib import import_module
from typing import TYPE_CHECKING, Literal

from anychip.attributes import replaced
from anychip.contracts import (
    AttentionOffer,
    Collectives,
    CollectivesOffer,
    Context,
    ModelParallel,
    ModelParallelOffer,
    OptimizerOffer,
    PackedAttentionCall,
    Precision,
    PrecisionOffer,
    ShardingContext,
    SpeedupOffer,
    Support,
    Zero1,
    Zero1Offer,
)
from anychip.portable.device import DeviceModuleBackend
from anychip.portable.host_limits import host_memory, host_peak_memory

if TYPE_CHECKING:
    import torch

__all__ = [
    "DeviceModuleBackend",
    "autocast_offer",
    "collectives_offer",
    "fused_adamw_offer",
    "host_collectives_offer",
    "host_memory",
    "host_peak_memory",
    "model_parallel_offer",
    "plain_attention",
    "plain_attention_offer",
    "speedup_offers",
    "tensor_parallel_offer",
    "zero_1_offer",
]


def autocast_offer(name: Literal["bf16", "fp16"], support: Support, reason: str) -> PrecisionOffer:
    """Offer mixed precision through `torch.autocast`, with loss scaling for fp16."""

    def create(context: Context) -> Precision:
        from anychip.portable.autocast import Autocast

        return Autocast(context.backend.device.type, name)

    rank = {"bf16": 20, "fp16": 10}[name]
    return PrecisionOffer(name=name, support=support, reason=reason, create=create, auto_rank=rank)


def collectives_offer(transport: str, *, bind_device: bool = False, exact_integers: bool = True) -> CollectivesOffer:
    """Offer collectives and DDP through the `torch.distributed` backend named `transport`.

    `bind_device` binds the process group to the device and connects at once, so that faults show early.
    `exact_integers=False` sends integer tensors through the host, for a transport that reduces them as floats.
    """

    def create(context: Context) -> Collectives:
        from anychip.portable.torch_collectives import join_processes

        return join_processes(context, transport, bind_device, exact_integers)

    return CollectivesOffer(name=transport, create=create)


def host_collectives_offer() -> CollectivesOffer:
    """Offer collectives for a device that has none: tensors are copied to the host and sent over gloo."""

    def create(context: Context) -> Collectives:
        from anychip.portable.host_collectives import HostCollectives

        return HostCollectives(collectives_offer("gloo").create(context))

    return CollectivesOffer(name="gloo", create=create)


def model_parallel_offer() -> ModelParallelOffer:
    """Offer every kind of model parallel, on DTensor, FSDP2 and torch's pipelining. Needs `collectives_offer`."""

    def create(context: ShardingContext) -> ModelParallel:
        from anychip.portable.model_parallel import DTensorModelParallel

        if context.groups.pipeline.size == 1:
            return DTensorModelParallel(context)
        from anychip.portable.pipeline.pipelined_sharding import PipelinedModelParallel

        return PipelinedModelParallel(context)

    return ModelParallelOffer(
        name="DTensor",
        tensor_parallel=True,
        fully_shard=True,
        shard_groups=True,
        offloads_parameters=True,
        sequence_parallel=True,
        pipeline_parallel=True,
        context_parallel=True,
        create=create,
    )


def tensor_parallel_offer() -> ModelParallelOffer:
    """Offer tensor, sequence and context parallel on plain tensors and any collectives, where DTensor cannot run."""

    def create(context: ShardingContext) -> ModelParallel:
        from anychip.portable.sliced import SlicedModelParallel

        return SlicedModelParallel(context)

    return ModelParallelOffer(
        name="plain slices",
        tensor_parallel=True,
        fully_shard=False,
        sequence_parallel=True,
        context_parallel=True,
        create=create,
    )


def plain_attention() -> AbstractContextManager[object]:
    """Return a context that computes attention from matrix products, for a device whose fused kernel has faults."""
    from anychip.portable.attention import attend

    return replaced(import_module("torch.nn.functional"), scaled_dot_product_attention=attend)


def plain_attention_offer(reason: str, *, only_with_dropout: bool = False) -> AttentionOffer:
    """Offer attention from matrix products, for a device whose fused kernel has faults. `reason` names them."""
    return AttentionOffer(
        name="plain operations",
        priority=-1,
        reason=reason,
        needs_verification=False,
        create=lambda context: import_module("anychip.portable.attention").PlainAttention(only_with_dropout),
    )


def fused_adamw_offer() -> OptimizerOffer:
    """Offer torch's fused AdamW on each rank's shards under tensor parallel, where the optimizer cannot use it."""
    return OptimizerOffer(
        name="fused AdamW",
        priority=-1,
        reason="on this rank's shards, since torch's own cannot mix sharded and unsharded weights",
        needs_verification=False,
        create=lambda context: import_module("anychip.portable.fused_adamw").create(context),
    )


def speedup_offers(
    *,
    default: bool = False,
    tokens_per_group: int = 4096,
    logits_at_once: int = 2**27,
    fused_dropout: bool = True,
    packed_attention: "Callable[[PackedAttentionCall], torch.Tensor | None] | None" = None,
) -> list[SpeedupOffer]:
    """Offer the speed-ups for a device that takes any shape without compiling. The defaults suit a GPU.

    `tokens_per_group` is how many tokens the device computes in the time that one more pass costs it.
    `logits_at_once` is how many logits `labelled_head` may hold at a time.
    `fused_dropout` says that the device's attention kernel is fast with dropout too.
    `packed_attention` is a kernel for examples of any lengths, whose result has the queries' shape. Without one, or
    where it returns `None`, the model's own attention runs on padded groups of examples.
    """

    def offer(
        name: str,
        priority: int,
        reason: str,
        *settings: object,
        suits_sharding: bool = True,
        suits_compiling: bool = True,
    ) -> SpeedupOffer:
        return SpeedupOffer(
            name=name,
            priority=priority,
            reason=reason,
            default=default,
            suits_sharding=suits_sharding,
            suits_compiling=suits_compiling,
            create=lambda context: import_module(f"anychip.portable.speedups.{name}").create(context, *settings),
        )

    scores_per_group = 32 * tokens_per_group
    return [
        offer("packing", 1, "the layers see only real tokens", scores_per_group, fused_dropout, packed_attention),
        offer(
            "length_groups",
            0,
            "examples of similar length run together, trimmed",
            tokens_per_group,
            suits_sharding=False,
        ),
        offer("labelled_head", 0, "the head and the loss run only where there is a label", logits_at_once),
        offer("fused_gelu", 0, "the activation is one operation"),
        offer("lean_lora", 0, "adapters make fewer full-size tensors and recompute less", suits_compiling=False),
    ]


def zero_1_offer() -> Zero1Offer:
    """Offer ZeRO-1 over any collectives. The state is sliced evenly where that is exact, else by whole parameters."""

    def create(context: ShardingContext) -> Zero1:
        from anychip.portable.sliced_optimizer import SlicedOptimizer

        return SlicedOptimizer(context)

    return Zero1Offer(name="slices or whole parameters", create=create)
