"""Steps over a data set with an index. A rank loads only its own examples, and no skipped ones."""

import math
from collections.abc import Iterator
from itertools import islice, tee
from typing import Any

import torch
import xxhash
from torch.utils.data import BatchSampler, RandomSampler, Subset

from anychip.batching.regrouped import RememberingCollator
from anychip.batching.step_layout import StepLayout, chunks
from anychip.batching.steps import Loader, MicroBatch, Origin, Step, StepSource, is_stored, length, loader_like
from anychip.batching.tensors import Batch, map_tensors, same_values
from anychip.contracts import Collectives
from anychip.errors import DataError
from anychip.randomness import seed_host

#: A rank's micro-batches as lists of indices, and the size of the step over all ranks.
Scheduled = tuple[list[list[int]], int]


class EpochSeededSampler(RandomSampler):
    """A shuffle that depends on a seed and the epoch alone. It is the stock Trainer's order."""

    def __init__(self, sampler: RandomSampler, seed: int) -> None:
        self._shuffler = torch.Generator()
        super().__init__(sampler.data_source, sampler.replacement, sampler.num_samples, self._shuffler)
        self.seed = seed
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        self._shuffler.manual_seed(self.seed + epoch)


def telling_examples(dataset: Any) -> list[object] | None:
    """A few examples that tell one split or shuffle from another, if reading them runs none of the user's code."""
    if isinstance(dataset, Subset):
        return list(dataset.indices[:64])
    if not is_stored(dataset):
        return None
    return [map_tensors(torch.clone, dataset[index]) for index in range(0, len(dataset), len(dataset) // 8 + 1)]


class _SeedingIndices(list[int]):
    """Seeds the worker that receives it, so that a micro-batch's random draws depend on no earlier one."""

    seed: int

    def __reduce__(self) -> tuple[object, ...]:
        return _seeded, (self.seed, list(self))


def _seeded(seed: int, indices: list[int]) -> list[int]:
    seed_host(seed)
    return indices


class _RefilledSampler:
    """A batch sampler that is refilled for each epoch, so that one loader and its workers serve them all."""

    schedule: Iterator[Scheduled]

    def __iter__(self) -> Iterator[list[int]]:
        return (indices for own, _ in self.schedule for indices in own)


class IndexedSteps(StepSource):
    loader: Loader

    def __init__(
        self,
        loader: Loader,
        layout: StepLayout,
        group: Collectives,
        remembering: RememberingCollator,
        pin: bool,
        *,
        only_pads: bool,
    ) -> None:
        super().__init__(loader, layout, group)
        collate = remembering.collate if only_pads else remembering
        # Any other batch sampler chose its batches for a reason, so they are dealt out unchanged.
        self._rebatches = type(loader.batch_sampler) is BatchSampler
        #: Yields indices, or else lists of them.
        self._order: Any = getattr(loader.batch_sampler, "sampler", None) if self._rebatches else loader.batch_sampler
        self._sampler, self._collate, self._only_pads = _RefilledSampler(), collate, only_pads
        self._loading = {"batch_sampler": self._sampler, "collate_fn": collate, "pin_memory": pin}
        # Only a process's first epoch starts persistent workers, so that must draw nothing that others would miss.
        if loader.persistent_workers:
            self._loading["generator"] = torch.Generator().manual_seed(torch.initial_seed())
        self.stop_workers()

    def may_draw(self) -> bool:
        dataset = self.loader.dataset
        # A subclass may augment, and a transform may be set at any time. A shuffle is drawn when its epoch starts.
        is_plain = type(dataset).__module__ in ("builtins", "datasets.arrow_dataset") and is_stored(dataset)
        return not (is_plain and self._only_pads and isinstance(self._order, RandomSampler))

    def stop_workers(self) -> None:
        self._reader = loader_like(self.loader, **self._loading)

    def _count(self) -> int | None:
        if (count := length(self._order)) is None:
            return None
        batches_per_step = self.layout.accumulation * self.group.size
        return self.layout.step_count(count) if self._rebatches else math.ceil(count / batches_per_step)

    def _start(self, epoch: int, skip: int) -> Iterator[Step]:
        schedule = self._schedule(skip)
        if self.loader.num_workers:
            schedule = self._seeding(
                schedule, xxhash.xxh3_64_intdigest(torch.get_rng_state().numpy().data), epoch, skip
            )
        self._sampler.schedule, schedule, first = tee(schedule, 3)
        # The loader draws its seed before the sampler runs, as it does for the stock Trainer.
        batches = iter(self._reader)
        next(first, None)
        return (
            Step([MicroBatch(next(batches), len(each), origin=Origin(each, self._load)) for each in own], size)
            for own, size in schedule
        )

    def _load(self, indices: list[int]) -> Batch:
        """Make a batch in this process, as the loader does."""
        dataset = self.loader.dataset
        load_all = getattr(dataset, "__getitems__", None)
        return self._collate(load_all(indices) if load_all else [dataset[index] for index in indices])

    def _seeding(self, schedule: Iterator[Scheduled], seed: int, epoch: int, done: int) -> Iterator[Scheduled]:
        for own, size in schedule:
            seeding = [_SeedingIndices(indices) for indices in own]
            for number, indices in enumerate(seeding):
                indices.seed = xxhash.xxh3_64_intdigest(repr((epoch, done, self.group.rank, number)).encode(), seed)
            yield [*seeding], size
            done += size

    def _require_same_data(self) -> None:
        dataset = self.loader.dataset
        first, *others = self.group.all_gather_object((length(dataset), telling_examples(dataset)))
        for rank, theirs in enumerate(others, start=1):
            if not same_values(first, theirs):
                raise DataError(
                    f"Ranks 0 and {rank} have different data sets, of {first[0]} and {theirs[0]} examples, so some "
                    "would be lost and others repeated. Give every rank the full set, and seed any split or shuffle."
                )

    def _schedule(self, skip: int) -> Iterator[Scheduled]:
        order, group = self._order, self.group
        if group.size > 1:
            self._require_same_data()
            # A sampler may draw from a generator that has drifted apart between the ranks.
            order = group.broadcast_object(list(order))
        elif isinstance(order, RandomSampler):
            order = list(order)  # It draws again when it ends, at a moment that a resume would not repeat.
        if self._rebatches:
            for step in self.layout.steps(islice(order, skip, None)):
                yield self.layout.micro_batches(step, group.rank), len(step)
            return
        for batches in chunks(order, self.layout.accumulation * group.size):
            size = sum(map(len, batches))
            if skip <= 0:
                yield batches[group.rank :: group.size], size
            skip -= size
