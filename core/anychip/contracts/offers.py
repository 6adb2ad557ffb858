"""The offers that hooks return. An offer is cheap: only the chosen one's `create` is called."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from anychip.contracts.collectives import Collectives
from anychip.contracts.context import AttentionContext, Context, OptimizerContext, ShardingContext, SpeedupContext
from anychip.contracts.kernels import AttentionKernel, OptimizerKernel
from anychip.contracts.precision import Precision
from anychip.contracts.sharding import ModelParallel, Zero1
from anychip.contracts.speedup import Speedup

Support = Literal["native", "emulated", "unsupported"]


@dataclass(frozen=True, kw_only=True)
class Offer:
    name: str
    #: Among offers of the same thing, the highest wins.
    priority: int = 0


@dataclass(frozen=True, kw_only=True)
class PrecisionOffer(Offer):
    support: Support
    #: Why the backend has that level of support, such as an instruction that the chip lacks.
    reason: str
    create: Callable[[Context], Precision]
    #: `precision="auto"` takes the native offer of highest rank above 0, else fp32. bf16 has 20, fp16 has 10.
    auto_rank: int = 0


@dataclass(frozen=True, kw_only=True)
class CollectivesOffer(Offer):
    """Offers communication over the transport `name`, spelt as in `ddp_backend`."""

    #: Returns the collectives of all ranks, adopting the process group if one already exists.
    create: Callable[[Context], Collectives]


@dataclass(frozen=True, kw_only=True)
class ModelParallelOffer(Offer):
    tensor_parallel: bool
    fully_shard: bool
    #: Whether its full sharding honours `request.shard_group_size`.
    shard_groups: bool = False
    #: Whether its full sharding honours `request.offload == "parameters"`, on one rank too. Then the shards of weights
    #: and gradients are on the host, where the optimizer updates them.
    offloads_parameters: bool = False
    #: Whether its tensor parallel honours `request.sequence_parallel`.
    sequence_parallel: bool = False
    #: Whether it divides a model's blocks among `groups.pipeline`, and sets `ModelParallel.pipeline`.
    pipeline_parallel: bool = False
    #: Whether it divides each sequence among `groups.context`, so that the mean of their gradients is the full one.
    context_parallel: bool = False
    #: Called once for each model.
    create: Callable[[ShardingContext], ModelParallel]


@dataclass(frozen=True, kw_only=True)
class Zero1Offer(Offer):
    #: Called once for each optimizer.
    create: Callable[[ShardingContext], Zero1]


@dataclass(frozen=True, kw_only=True)
class SpeedupOffer(Offer):
    """Offers a speed-up. If two speed-ups would do the same work, the one of higher priority does it."""

    #: What the speed-up does, as the plan shows it.
    reason: str
    #: A gain was measured on this backend. Otherwise, when `speedups` is unset, it must first win a timing.
    default: bool = False
    #: It suits full sharding and tensor parallel. Data-parallel ranks have other batches, and one may run without it,
    #: so it must leave the collectives among them as they are: it calls each block once, through the block's hooks.
    suits_sharding: bool = False
    #: It suits `torch_compile`, which then compiles block by block. A new pass or length must not need a new graph.
    suits_compiling: bool = False
    #: Called for each training and evaluation. Returns the speed-up, or why it does not suit the model.
    create: Callable[[SpeedupContext], Speedup | str]


@dataclass(frozen=True, kw_only=True)
class KernelOffer(Offer):
    """Offers a kernel. The one of highest priority that suits the model or the optimizer is used."""

    #: What the kernel is for, as the plan shows it.
    reason: str
    #: With `verify="auto"`, a run is checked against the CPU even if its backend does not ask for that.
    needs_verification: bool = True


@dataclass(frozen=True, kw_only=True)
class AttentionOffer(KernelOffer):
    #: Called once for each model. Returns the kernel, why it does not suit the model, or `None` if it is not needed.
    create: Callable[[AttentionContext], AttentionKernel | str | None]


@dataclass(frozen=True, kw_only=True)
class OptimizerOffer(KernelOffer):
    #: Called once for each optimizer. Returns the kernel, why it does not suit that, or `None` if it is not needed.
    create: Callable[[OptimizerContext], OptimizerKernel | str | None]
