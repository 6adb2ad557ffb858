"""The training that is to be planned."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from anychip.arguments.choices import Choices
from anychip.arguments.settings import LoopSettings
from anychip.batching.tensors import Batch
from anychip.contracts import Processes
from anychip.layout.mesh import MODEL_AXES
from anychip.layout.shard_groups import with_full_sharding
from anychip.planning.target import Target

#: Keywords of `anychip.TrainingArguments`.
Settings = Mapping[str, Any]
OptimizerRecipe = tuple[type[torch.optim.Optimizer], Mapping[str, Any]]
_OF_THE_DEVICE = ("backend", "backend_options", "plugin_options", "device_type", "transport", "shards_within_hosts")


@dataclass(frozen=True, kw_only=True)
class Workload:
    #: A micro-batch of the longest examples, for each of `micro_batch_sizes`. Empty if their shapes are not known.
    batches: Mapping[int, Batch]
    #: The examples of a step, over all ranks.
    step_size: int
    #: The most examples in a micro-batch.
    micro_batch_size: int
    #: The user has chosen that size. With `may_give_way`, it is still lowered where nothing fits otherwise.
    keeps_micro_batch_size: bool
    may_give_way: bool = False
    #: The values that activation checkpointing may have.
    recomputing: tuple[bool, ...]
    optimizer: OptimizerRecipe
    #: What the user has asked of the runtime, which every layout keeps.
    keywords: Settings
    #: Nothing but the loss is read from the model's output.
    loss_only: bool = True
    #: Whether several ranks may work on one example, which changes how many micro-batches a rank has.
    may_share_examples: bool = True

    @classmethod
    def of(cls, settings: LoopSettings, target: Target, **fields: Any) -> "Workload":
        """Its step has the examples that the Trainer would give one, in the layout that the user has set."""
        size = fields.setdefault("micro_batch_size", settings.micro_batch_size)
        shared_by = math.prod(fields["keywords"].get(keyword, 1) for keyword in MODEL_AXES.values())
        ranks = max(target.devices // shared_by, 1) if target.devices > 1 else target.capabilities.stock_devices
        step_size = settings.effective_batch_size or size * settings.accumulation * ranks
        return cls(**{**fields, "micro_batch_size": min(size, step_size)}, step_size=step_size)


def kept_keywords(choices: Choices, target: Target) -> Settings:
    """The choices that bear on memory, with a precision that can be rehearsed."""
    settled = with_full_sharding(choices, Processes(size=target.devices, local_size=target.devices_per_host))
    kept = {name: choice.value for name, choice in settled.items() if name not in _OF_THE_DEVICE}
    return {**kept, "precision": target.precision if target.precision in ("fp32", "fp16") else "bf16"}


def micro_batch_sizes(largest: int) -> list[int]:
    """The size, its half and so on, down to 1."""
    return [largest, *micro_batch_sizes(math.ceil(largest / 2))] if largest > 1 else [1]
