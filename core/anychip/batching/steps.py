"""A step, its micro-batches, and what every source of steps has in common."""

import copy
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence, Sized
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, TypeAlias

import torch
from torch.utils.data import DataLoader, TensorDataset

from anychip.batching.step_layout import StepLayout, chunks
from anychip.batching.tensors import Batch, is_table, take_examples
from anychip.contracts import Collectives
from anychip.randomness import RngState

#: One item of a data set.
Example: TypeAlias = Any
Loader: TypeAlias = DataLoader[Example]
Collate: TypeAlias = Callable[[list[Example]], Batch]


@dataclass(frozen=True)
class Origin:
    """What a batch was made from: its examples, or their indices, and the function that makes a batch of them."""

    items: Sequence[Example]
    collate: Collate

    def micro_batch(self) -> "MicroBatch":
        return MicroBatch(self.collate(shallow_copies(self.items)), len(self.items), origin=self)


def on_copies(collate: Collate | None) -> Collate | None:
    """Make a collator that may be given the same examples again."""
    return collate and (lambda examples: collate(shallow_copies(examples)))


def shallow_copies(examples: Sequence[Example]) -> list[Example]:
    """Copy examples that will be collated again, since many collators pop their labels."""
    return [copy.copy(each) if isinstance(each, MutableMapping) else each for each in examples]


@dataclass(frozen=True)
class MicroBatch:
    #: On the host.
    batch: Batch
    #: The examples in it.
    size: int
    #: Its share of the step's loss. A filler, which only keeps a rank in step with the others, has 0.
    weight: float = 1.0
    origin: Origin | None = field(default=None, repr=False)

    def __getstate__(self) -> dict[str, object]:
        """Leave the origin, which holds the data set, out of what is sent to another rank."""
        return {**vars(self), "origin": None}

    @property
    def can_split(self) -> bool:
        """False where the examples are packed or paired, and are not at hand to be collated again."""
        return self.origin is not None or is_table(self.batch, self.size)

    def split(self, most: int | None) -> list["MicroBatch"]:
        """Split into micro-batches of at most so many examples, if that is possible."""
        if most is None or self.size <= most or not self.can_split:
            return [self]
        if (origin := self.origin) and not is_table(self.batch, self.size):
            return [Origin(items, origin.collate).micro_batch() for items in chunks(origin.items, most)]
        return [MicroBatch(take_examples(self.batch, part), len(part)) for part in chunks(range(self.size), most)]


@dataclass(frozen=True)
class Step:
    #: This rank's. There may be none.
    micro_batches: list[MicroBatch]
    #: The examples of the step, over all ranks.
    size: int


class StepSource(ABC):
    """The steps of each epoch. Every rank gets as many, and each example is in exactly one micro-batch."""

    def __init__(self, loader: Iterable[Batch], layout: StepLayout, group: Collectives) -> None:
        self.loader = loader
        self.layout = layout
        self.group = group

    @cached_property
    def count(self) -> int | None:
        """The steps in an epoch, if that is known. The first time, all ranks must ask together."""
        return self._count()

    @abstractmethod
    def _count(self) -> int | None: ...

    @abstractmethod
    def _start(self, epoch: int, skip: int) -> Iterator[Step]:
        """Fix an epoch's order and pass over its first `skip` examples now, but load no step yet."""

    def note(self) -> tuple[str, str] | None:
        """A choice that was made about the data, and its reason, for the plan."""
        return None

    def stop_workers(self) -> None:  # noqa: B027
        """End any persistent workers. The next epoch would start others."""

    def may_draw(self) -> bool:
        """Whether reading the next step may draw random numbers."""
        return True

    def own_state(self) -> RngState:
        """The state that the coming examples depend on, beside the global generators."""
        generators = {name: getattr(holder, "generator", None) for name, holder in self._generator_holders().items()}
        return {name: each.get_state() for name, each in generators.items() if isinstance(each, torch.Generator)}

    def set_own_state(self, state: RngState) -> None:
        for name, holder in self._generator_holders().items():
            if name in state and hasattr(holder, "generator"):
                # A collator makes its own when first used, and transformers' would replace any other.
                getattr(holder, "create_rng", lambda: None)()
                holder.generator = holder.generator or torch.Generator()
                holder.generator.set_state(state[name])

    def _generator_holders(self) -> dict[str, object]:
        collator = getattr(self.loader, "collate_fn", None)
        return {
            "loader": self.loader,
            "sampler": getattr(getattr(self.loader, "batch_sampler", None), "sampler", None),
            "collator": getattr(collator, "data_collator", collator),
        }

    def epoch(self, number: int, skip: int = 0) -> Iterator[Step]:
        """The steps of an epoch, after its first `skip` examples."""
        batches = getattr(self.loader, "batch_sampler", None)
        parts = [getattr(self.loader, name, None) for name in ("sampler", "dataset")]
        for part in (self.loader, *parts, batches, getattr(batches, "sampler", None)):
            if part is not None and hasattr(part, "set_epoch"):
                part.set_epoch(number)
        return self._start(number, skip)


def length(container: object) -> int | None:
    try:
        return len(container) if isinstance(container, Sized) else None
    except TypeError:  # A loader over a stream has __len__ whether the stream does or not.
        return None


def is_stored(dataset: object) -> bool:
    """Whether its examples are plain stored data: a list, tensors, or a `datasets.Dataset` without a transform."""
    if hasattr(dataset, "select_columns") and isinstance(formatting := getattr(dataset, "format", None), dict):
        return bool(formatting["type"] != "custom")
    return type(dataset) in (list, TensorDataset)


def loader_like(loader: Loader, **changes: object) -> Loader:
    """Make a loader over the same data with the same workers. `changes` says how it batches."""
    names = (
        "collate_fn",
        "num_workers",
        "pin_memory",
        "timeout",
        "multiprocessing_context",
        "generator",
        "prefetch_factor",
        "persistent_workers",
    )
    settings = {name: getattr(loader, name) for name in names}
    settings.update(changes, worker_init_fn=partial(_start_worker, loader.worker_init_fn))
    return DataLoader(loader.dataset, **settings)


def _start_worker(start: Callable[[int], None] | None, number: int) -> None:
    # A signal to the job's process group would end the workers, and the step with them.
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)
    if start is not None:
        start(number)
