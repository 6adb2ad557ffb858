"""Steps over a data set with an index. A process loads only its own rows, and no skipped ones."""

import math
from collections.abc import Iterator
from itertools import islice, tee
from typing import Any

import torch
import xxhash
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, Subset

from anychip.batching.layout import StepLayout, chunks
from anychip.batching.steps import Collate, Step, Steps, is_stored, length, loader_like
from anychip.batching.tensors import map_tensors, same_values
from anychip.contracts import Collectives
from anychip.errors import DataError
from anychip.randomness import seed_host

#: A process's pieces as lists of indices, and the rows of the whole step.
Scheduled = tuple[list[list[Any]], int]


class EpochSeededSampler(RandomSampler):
    """A shuffle that depends on a seed and the epoch alone. It is the stock Trainer's order."""

    def __init__(self, sampler: RandomSampler, seed: int) -> None:
        self._shuffler = torch.Generator()
        super().__init__(sampler.data_source, sampler.replacement, sampler.num_samples, self._shuffler)
        self.seed = seed
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        self._shuffler.manual_seed(self.seed + epoch)


def some_rows(dataset: Any) -> Any:
    """What tells one split or shuffle from another, where reading it runs none of the user's code."""
    if isinstance(dataset, Subset):
        return list(dataset.indices[:64])
    if not is_stored(dataset):
        return None
    return [map_tensors(torch.clone, dataset[index]) for index in range(0, len(dataset), len(dataset) // 8 + 1)]


class _SeedingIndices(list[Any]):
    """Seeds the worker that receives it. So a piece's random draws depend on no piece before it, loaded or not."""

    seed: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _seeded, (self.seed, list(self))


def _seeded(seed: int, indices: list[Any]) -> list[Any]:
    seed_host(seed)
    return indices


class _Feed:
    """A batch sampler that is refilled for each epoch, so that one loader and its workers serve them all."""

    schedule: Iterator[Scheduled]

    def __iter__(self) -> Iterator[list[Any]]:
        return (piece for pieces, _ in self.schedule for piece in pieces)


class IndexedSteps(Steps):
    def __init__(
        self, loader: DataLoader[Any], layout: StepLayout, group: Collectives, collate: Collate, pin: bool
    ) -> None:
        super().__init__(loader, layout, group)
        self._batches: Any = loader.batch_sampler
        # Any other batch sampler chose its batches for a reason, so they are dealt out whole.
        self._by_rows = type(self._batches) is BatchSampler
        self._feed = _Feed()
        self._loading = {"batch_sampler": self._feed, "collate_fn": collate, "pin_memory": pin}
        # Only a process's first epoch starts persistent workers, so that must draw nothing that others would miss.
        if loader.persistent_workers:
            self._loading["generator"] = torch.Generator().manual_seed(torch.initial_seed())
        self.stop_workers()

    def stop_workers(self) -> None:
        self._reader = loader_like(self.loader, **self._loading)

    def _count(self) -> int | None:
        if self._by_rows:
            rows = length(self._batches.sampler)
            return None if rows is None else self.layout.step_count(rows)
        batches = length(self._batches)
        return None if batches is None else math.ceil(batches / (self.layout.accumulation * self.group.size))

    def _start(self, skip_rows: int) -> Iterator[Step]:
        schedule = self._schedule(skip_rows)
        if self.loader.num_workers:
            schedule = self._seeding(schedule, xxhash.xxh3_64_intdigest(torch.get_rng_state().numpy().data), skip_rows)
        self._feed.schedule, schedule, first = tee(schedule, 3)
        # The loader draws its seed before the sampler runs, as it does for the stock Trainer.
        batches = iter(self._reader)
        next(first, None)
        return (
            Step([next(batches) for _ in pieces], [len(piece) for piece in pieces], rows) for pieces, rows in schedule
        )

    def _seeding(self, schedule: Iterator[Scheduled], seed: int, rows_done: int) -> Iterator[Scheduled]:
        for pieces, rows in schedule:
            seeding = [_SeedingIndices(piece) for piece in pieces]
            for number, piece in enumerate(seeding):
                place = (self.number, rows_done, self.group.rank, number)
                piece.seed = xxhash.xxh3_64_intdigest(repr(place).encode(), seed)
            yield [*seeding], rows
            rows_done += rows

    def _require_same_data(self) -> None:
        dataset = self.loader.dataset
        first, *others = self.group.all_gather_object((length(dataset), some_rows(dataset)))
        for rank, theirs in enumerate(others, start=1):
            if not same_values(first, theirs):
                raise DataError(
                    f"Ranks 0 and {rank} have different data sets, of {first[0]} and {theirs[0]} rows, so rows would "
                    "be lost and repeated. Give every process the whole set, and seed any split or shuffle in it."
                )

    def _schedule(self, skip_rows: int) -> Iterator[Scheduled]:
        order = self._batches.sampler if self._by_rows else self._batches
        if self.group.size > 1:
            self._require_same_data()
            # A sampler may draw from a generator that has drifted apart between the processes.
            order = self.group.broadcast_object(list(order))
        if self._by_rows:
            for step in self.layout.steps(islice(order, skip_rows, None)):
                yield self.layout.pieces(step, self.group.rank), len(step)
            return
        for batches in chunks(order, self.layout.accumulation * self.group.size):
            rows = sum(map(len, batches))
            if skip_rows <= 0:
                yield batches[self.group.rank :: self.group.size], rows
            skip_rows -= rows
