"""What every source of steps has in common."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch.utils.data import DataLoader, TensorDataset

from anychip.batching.layout import StepLayout
from anychip.contracts import Collectives

Collate = Callable[[Any], Any]


@dataclass(frozen=True)
class Step:
    #: This process's batches, on the host. There may be none.
    pieces: list[Any]
    #: The rows in each of them.
    piece_rows: list[int]
    #: The rows of the step, over all processes.
    rows: int


class Steps(ABC):
    """The steps of an epoch. Every process gets the same number, and each row is in exactly one piece."""

    def __init__(self, loader: Any, layout: StepLayout, group: Collectives) -> None:
        self.loader = loader
        self.layout = layout
        self.group = group
        #: Of the epoch in hand.
        self.number = 0

    @cached_property
    def count(self) -> int | None:
        """The steps in an epoch, if that is known. The first time, all processes must ask together."""
        return self._count()

    @abstractmethod
    def _count(self) -> int | None: ...

    @abstractmethod
    def _start(self, skip_rows: int) -> Iterator[Step]:
        """Begin an epoch: fix its order and pass over the skipped rows now, but load no step yet."""

    def note(self) -> tuple[str, str] | None:
        """A choice that was made about the data, and its reason, for the plan."""
        return None

    def stop_workers(self) -> None:  # noqa: B027
        """End any persistent workers. The next epoch would start others."""

    def own_state(self) -> dict[str, Any]:
        """What the coming rows depend on, beside the global generators."""
        generators = {name: getattr(holder, "generator", None) for name, holder in self._generator_holders().items()}
        return {name: each.get_state() for name, each in generators.items() if isinstance(each, torch.Generator)}

    def set_own_state(self, state: dict[str, Any]) -> None:
        for name, holder in self._generator_holders().items():
            if name in state and hasattr(holder, "generator"):
                # A collator makes its own when first used, and transformers' would replace any other.
                getattr(holder, "create_rng", lambda: None)()
                holder.generator = holder.generator or torch.Generator()
                holder.generator.set_state(state[name])

    def _generator_holders(self) -> dict[str, Any]:
        collator = getattr(self.loader, "collate_fn", None)
        return {
            "loader": self.loader,
            "sampler": getattr(getattr(self.loader, "batch_sampler", None), "sampler", None),
            "collator": getattr(collator, "data_collator", collator),
        }

    def epoch(self, number: int, skip_rows: int = 0) -> Iterator[Step]:
        batches = getattr(self.loader, "batch_sampler", None)
        parts = [getattr(self.loader, name, None) for name in ("sampler", "dataset")]
        for part in (self.loader, *parts, batches, getattr(batches, "sampler", None)):
            if part is not None and hasattr(part, "set_epoch"):
                part.set_epoch(number)
        self.number = number
        return self._start(skip_rows)


def length(container: Any) -> int | None:
    try:
        return len(container) if isinstance(container, Sized) else None
    except TypeError:  # A loader over a stream has __len__ whether the stream does or not.
        return None


def is_stored(dataset: Any) -> bool:
    """Whether its rows are plain stored data: a list, tensors, or a `datasets.Dataset` without a transform."""
    if hasattr(dataset, "select_columns") and isinstance(getattr(dataset, "format", None), dict):
        return bool(dataset.format["type"] != "custom")
    return type(dataset) in (list, TensorDataset)


def loader_like(loader: DataLoader[Any], **changes: Any) -> DataLoader[Any]:
    """A loader over the same data with the same workers. `changes` says how it batches."""
    names = (
        "collate_fn",
        "num_workers",
        "pin_memory",
        "timeout",
        "worker_init_fn",
        "multiprocessing_context",
        "generator",
        "prefetch_factor",
        "persistent_workers",
    )
    settings = {**{name: getattr(loader, name) for name in names}, **changes}
    settings["worker_init_fn"] = partial(_start_worker, loader.worker_init_fn)
    return DataLoader(loader.dataset, **settings)


def _start_worker(start: Callable[[int], None] | None, number: int) -> None:
    # A signal to the job's process group would end the workers, and the step with them.
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)
    if start is not None:
        start(number)
