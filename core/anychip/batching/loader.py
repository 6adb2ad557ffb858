"""A user's data loader, shared among the processes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, RandomSampler

from anychip.batching.indexed import EpochSeededSampler, IndexedSteps
from anychip.batching.layout import StepLayout
from anychip.batching.prebatched import PrebatchedSteps
from anychip.batching.steps import Collate, Step, Steps, loader_like
from anychip.batching.streamed import StreamedSteps, stream_loader
from anychip.batching.tensors import to_device
from anychip.contracts import Backend, Collectives, Groups
from anychip.errors import DataError, warn


@dataclass
class Share:
    """What the batch in hand counts for. Whoever hands out batches sets it; backward and gathering read it."""

    #: The factor on its loss which makes the average over processes the loss of the whole step.
    weight: float = 1.0
    #: It only keeps this process in step with the others, and its rows do not count.
    spare: bool = False
    #: A loader has ended in which the processes' parts were uneven, so a batch kept from it has lost its weight.
    stale: bool = False

    def set(self, weight: float = 1.0, spare: bool = False) -> None:
        self.weight, self.spare, self.stale = weight, spare, False


def any_batch(own: list[Any], group: Collectives) -> Any:
    """The first batch of the first process that has one, or `None`. Called by all processes together."""
    return next((batches[0] for batches in group.all_gather_object(own[:1]) if batches), None)


def own_or_spare(own: list[Any], group: Collectives) -> Any:
    """This process's batch or, if it has none, another's: a sharded model runs only if every process runs it."""
    if all(group.all_gather_object(bool(own))):
        return own[0]
    spare = any_batch(own, group)
    return own[0] if own else spare


class SharedLoader:
    """Yields this process's part of each batch, on the device. Other attributes are the original loader's."""

    def __init__(
        self,
        loader: Any,
        backend: Backend,
        groups: Groups,
        share: Share,
        *,
        per_process: bool,
        seed: int | None = None,
        split_stream: bool | None = None,
        collate: Collate | None = None,
    ) -> None:
        """`per_process`: its batch size is for one process. `seed`: shuffle by this and the epoch alone."""
        if seed is not None and _shuffles_plainly(loader):
            sampler = EpochSeededSampler(loader.sampler, seed)
            loader = loader_like(loader, sampler=sampler, batch_size=loader.batch_size, drop_last=loader.drop_last)
        self._loader = loader
        self._backend = backend
        self._groups = groups
        self._share = share
        self._split_stream = split_stream
        self._collate = collate
        self._epoch = 0
        processes = groups.data.size
        rows = getattr(loader, "batch_size", None) or 1
        #: One piece for each process in each step.
        self.layout = StepLayout(
            step_rows=rows * processes if per_process else rows,
            piece_rows=rows,
            processes=processes,
            drop_last=getattr(loader, "drop_last", False),
        )
        self._steps: dict[StepLayout, Steps] = {}
        # Counted while all processes are here, since a progress bar asks in only one.
        self._length = self.steps(self.layout).count

    def __getattr__(self, name: str) -> Any:
        if name == "_loader":
            raise AttributeError(name)
        return getattr(self._loader, name)

    def steps(self, layout: StepLayout) -> Steps:
        """The same data in steps of another layout. They are kept, and with them any persistent workers."""
        if layout not in self._steps:
            self._steps[layout] = self._new_steps(layout)
        return self._steps[layout]

    def stop_workers(self) -> None:
        for steps in self._steps.values():
            steps.stop_workers()

    def keep_last(self) -> None:
        """Include an incomplete last batch, whatever the original loader does."""
        self.layout = replace(self.layout, drop_last=False)
        self._length = self.steps(self.layout).count

    def _new_steps(self, layout: StepLayout) -> Steps:
        loader, group = self._loader, self._groups.data
        if not isinstance(loader, DataLoader) or loader.batch_sampler is None or self._has_own_rows():
            return PrebatchedSteps(loader, layout, group)
        collate = self._collate or loader.collate_fn
        pin = loader.pin_memory and self._backend.capabilities.pinned_memory
        if not isinstance(loader.dataset, IterableDataset):
            return IndexedSteps(loader, layout, group, collate, pin)
        if group.size == 1 and loader.num_workers and layout.step_rows == layout.piece_rows:
            # Nothing has to be pooled, so the workers can collate.
            batching = {"batch_size": layout.piece_rows, "drop_last": layout.drop_last}
            reader = stream_loader(loader, collate_fn=collate, pin_memory=pin, **batching)
            return PrebatchedSteps(reader, layout, group)
        return StreamedSteps(loader, layout, group, collate, self._split_stream)

    def _has_own_rows(self) -> bool:
        sampler = self._loader.sampler
        if not isinstance(sampler, DistributedSampler):
            return False
        if sampler.num_replicas != self._groups.data.size:
            raise DataError(
                f"The DistributedSampler deals rows to {sampler.num_replicas} processes, but "
                f"{self._groups.data.size} see different rows. Remove it: anychip shares the rows out itself."
            )
        if repeated := max(0, sampler.total_size - len(self._loader.dataset)):
            message = f"The DistributedSampler repeats {repeated} rows. Remove it, and anychip uses each row once."
            warn(message)
        return True

    def in_step(self, step: Step) -> Step:
        """Give the processes that share a model the same batches, whatever randomness went into them."""
        group = self._groups.tensor
        if group.size == 1:
            return step
        # Their dropout masks must agree too, or the weights that each holds whole would drift apart.
        pieces, host, device = group.broadcast_object((step.pieces, torch.get_rng_state(), self._backend.rng_state()))
        self._backend.set_rng_state(device)
        torch.set_rng_state(host)
        return replace(step, pieces=pieces)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("This loader reads a stream, whose length is not known.")
        return self._length

    def __iter__(self) -> Iterator[Any]:
        group = self._groups.data
        epoch, self._epoch = self._epoch, self._epoch + 1
        uneven = False
        try:
            for step in map(self.in_step, self.steps(self.layout).epoch(epoch)):
                uneven = uneven or step.rows % group.size != 0
                self._share.set(sum(step.piece_rows) * group.size / step.rows, spare=not step.pieces)
                yield to_device(own_or_spare(step.pieces, group), self._backend)
        finally:
            self._share.set()
            self._share.stale = uneven


def _shuffles_plainly(loader: Any) -> bool:
    return (
        isinstance(loader, DataLoader)
        and type(loader.batch_sampler) is BatchSampler
        and type(loader.sampler) is RandomSampler
    )
