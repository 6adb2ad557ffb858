"""What hooks return. An offer is cheap: only the chosen one's `create` is called."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from anychip.contracts.collectives import Collectives
from anychip.contracts.context import Context, ShardingContext, SpeedupContext
from anychip.contracts.precision import Precision
from anychip.contracts.sharding import ModelParallel, Zero1
from anychip.contracts.speedup import Speedup

Support = Literal["native", "emulated", "unsupported"]


@dataclass(frozen=True, kw_only=True)
class Offer:
    name: str
    #: Decides between offers of the same thing.
    priority: int = 0


@dataclass(frozen=True, kw_only=True)
class PrecisionOffer(Offer):
    support: Support
    #: Why it has that support, such as the instruction that the chip lacks.
    reason: str
    create: Callable[[Context], Precision]
    #: `precision="auto"` takes the native offer of highest rank above 0, else fp32. bf16 has 20, fp16 has 10.
    auto_rank: int = 0


@dataclass(frozen=True, kw_only=True)
class CollectivesOffer(Offer):
    """`name` is the transport, as `ddp_backend` would name it."""

    #: Returns the collectives of all processes, adopting a process group that already exists.
    create: Callable[[Context], Collectives]


@dataclass(frozen=True, kw_only=True)
class ModelParallelOffer(Offer):
    tensor_parallel: bool
    fully_shard: bool
    #: Called once for each model.
    create: Callable[[ShardingContext], ModelParallel]


@dataclass(frozen=True, kw_only=True)
class Zero1Offer(Offer):
    #: Called once for each optimizer.
    create: Callable[[ShardingContext], Zero1]


@dataclass(frozen=True, kw_only=True)
class SpeedupOffer(Offer):
    """Where two of different names would do the same work, the one of higher priority does it."""

    #: What it does, for the plan.
    reason: str
    #: Use it unasked, which is for a gain that has been measured on this backend.
    default: bool = False
    #: Called for each training and evaluation. Returns the speed-up, or why it does not suit the model.
    create: Callable[[SpeedupContext], Speedup | str]
