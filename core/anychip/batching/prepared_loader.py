"""A user's data loader, with each batch divided among the ranks."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset

from anychip.batching.cursor import DataCursor, Position
from anychip.batching.indexed import IndexedSteps
from anychip.batching.own_loaders import has_distributed_sampler
from anychip.batching.prebatched import PrebatchedSteps
from anychip.batching.regrouped import RememberingCollator
from anychip.batching.step_layout import StepLayout
from anychip.batching.steps import Collate, MicroBatch, Step, StepSource, length, on_copies
from anychip.batching.streamed import StreamedSteps, stream_loader
from anychip.batching.tensors import Batch, map_tensors, tensors_in, to_device
from anychip.contracts import Backend, Collectives, Groups
from anychip.randomness import RngState

T = TypeVar("T")


@dataclass
class CurrentBatch:
    """What is known of the batch in hand. A loader or a step sets it, and backward and gathering read it."""

    #: The factor on its loss that makes the average over ranks the loss of the full step.
    weight: float = 1.0
    #: It only keeps this rank in step with the others, and its examples do not count.
    is_filler: bool = False
    #: A loader has ended that gave the ranks unequal parts, so a batch kept from it has lost its weight.
    is_stale: bool = False
    #: From a loader: the batch as it was collated, by what, and each tensor on the device with its original.
    collated: MicroBatch | None = None
    collate: Collate | None = None
    originals: dict[torch.Tensor, torch.Tensor] = field(default_factory=dict)

    def gather(self, data: Batch, group: Collectives) -> Batch:
        """Join the ranks' results for this batch: each example once, in order."""
        kept = slice(0 if self.is_filler else None)
        return map_tensors(lambda tensor: group.all_gather(torch.atleast_1d(tensor)[kept]), data)


def first_of_any_rank(own: Sequence[T], group: Collectives) -> T | None:
    """The first item of the first rank that has any. All ranks call this together."""
    having = group.all_gather_object(bool(own))
    if not any(having):
        return None
    source = having.index(True)
    return group.broadcast_object(own[0] if own else None, source)


def own_or_filler(own: Sequence[MicroBatch], group: Collectives) -> MicroBatch:
    """This rank's first micro-batch or, if it has none, another's: a sharded model runs only if all ranks run it."""
    filler = None if all(group.all_gather_object(bool(own))) else first_of_any_rank(own, group)
    return own[0] if own or filler is None else replace(filler, weight=0.0)


class PreparedLoader(DataLoader[Batch]):
    """Yields this rank's part of each batch, on the device. Other attributes are the original loader's."""

    def __init__(
        self,
        loader: Iterable[Batch],
        backend: Backend,
        groups: Groups,
        current: CurrentBatch,
        *,
        size_is_per_rank: bool = False,
        split_stream: bool | None = None,
        collate: Collate | None = None,
        only_pads: bool = False,
        makes_own_batches: bool = False,
    ) -> None:
        self._loader = loader
        self._makes_own_batches = makes_own_batches
        self._backend = backend
        self._groups = groups
        self._current = current
        self._split_stream = split_stream
        self._collate = collate
        #: The collator is known to give a table of its examples, and to draw no random numbers.
        self._only_pads = only_pads
        self._sources: dict[StepLayout, StepSource] = {}
        ranks, size = groups.data.size, getattr(loader, "batch_size", None) or 1
        #: One micro-batch for each rank in each step.
        self.layout = StepLayout(
            step_size=size * ranks if size_is_per_rank else size,
            micro_batch_size=size,
            ranks=ranks,
            drop_last=getattr(loader, "drop_last", False),
        )
        # Counted while all ranks are here, since a progress bar asks on only one.
        self._length = self.steps(self.layout).count
        self.resume(Position(), None)

    def __getattr__(self, name: str) -> Any:
        if name == "_loader":
            raise AttributeError(name)
        return getattr(self._loader, name)

    def steps(self, layout: StepLayout) -> StepSource:
        """The same data in steps of another layout. They are kept, and with them any persistent workers."""
        if layout not in self._sources:
            self._sources[layout] = self._new_source(layout)
        return self._sources[layout]

    def stop_workers(self) -> None:
        for source in self._sources.values():
            source.stop_workers()

    def keep_last(self) -> None:
        """Include an incomplete last batch, whatever the original loader does."""
        self.layout = replace(self.layout, drop_last=False)
        self._length = self.steps(self.layout).count

    def _new_source(self, layout: StepLayout) -> StepSource:
        loader, group = self._loader, self._groups.data
        if not isinstance(loader, DataLoader) or loader.batch_sampler is None:
            return PrebatchedSteps(loader, layout, group)
        if has_distributed_sampler(loader, group.size) or self._makes_own_batches:
            return PrebatchedSteps(loader, layout, group)
        collate = RememberingCollator(self._collate or loader.collate_fn)
        pin = loader.pin_memory and self._backend.capabilities.pinned_memory
        if not isinstance(loader.dataset, IterableDataset):
            return IndexedSteps(loader, layout, group, collate, pin, only_pads=self._only_pads)
        if group.size == 1 and loader.num_workers and layout.step_size == layout.micro_batch_size:
            # Nothing has to be pooled, so the workers can collate.
            batching = {"batch_size": layout.micro_batch_size, "drop_last": layout.drop_last}
            reader = stream_loader(loader, collate_fn=replace(collate, most=None), pin_memory=pin, **batching)
            return PrebatchedSteps(reader, layout, group, collate)
        return StreamedSteps(loader, layout, group, collate, self._split_stream)

    def synchronized(self, step: Step) -> Step:
        """Give the ranks that share a model the same micro-batches, whatever randomness went into them."""
        groups = self._groups
        if groups.data.size == groups.world.size:
            return step
        # They must split a micro-batch alike, and only the sender would have its origin.
        step = replace(step, micro_batches=[replace(each, origin=None) for each in step.micro_batches])
        # Their dropout masks must agree too, or the weights that they replicate would drift apart.
        shared = (step, torch.get_rng_state(), self._backend.rng_state())
        for group in (groups.pipeline, groups.context, groups.tensor):
            shared = group.broadcast_object(shared)
        step, host, device = shared
        self._backend.set_rng_state(device)
        torch.set_rng_state(host)
        return step

    def resume(self, position: Position, generators: RngState | None) -> None:
        """Have the next pass over the loader begin at `position`."""
        self.cursor = DataCursor(self.steps(self.layout), self._backend, position, generators)
        if not position.rows:  # Otherwise the epoch is opened from the generators that it first had.
            self.cursor.restore_generators()
        #: The number of the epoch that the next pass over the loader reads, or finishes after a resume.
        self.next_epoch = position.epoch

    def set_epoch(self, epoch: int) -> None:
        self.next_epoch = epoch

    @property
    def base_dataloader(self) -> Iterable[Batch]:
        """The original loader, under accelerate's name."""
        return self._loader

    @property
    def total_batch_size(self) -> int:
        """The examples in a batch over all ranks, under accelerate's name."""
        return self.layout.step_size

    @property
    def total_dataset_length(self) -> int | None:
        return length(self.dataset)

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("This loader reads a stream, whose length is not known.")
        return self._length

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        if not self.cursor.resumed or self.cursor.position.epoch != self.next_epoch:
            self.resume(Position(self.next_epoch), None)
        self.next_epoch += 1
        cursor, group, uneven = self.cursor, self._groups.data, False
        # An evaluation may run between fetching another loader's batch and its step.
        outer = replace(self._current) if self._current.collated else None
        try:
            for step in map(self.synchronized, cursor.open_epoch(read_ahead=False)):
                uneven = uneven or step.size % group.size != 0
                cursor.advance(step)
                yield self._hand_out(step)
            cursor.end_epoch()
        finally:
            vars(self._current).update(vars(outer or CurrentBatch(is_stale=uneven)))

    def _hand_out(self, step: Step) -> Batch:
        group = self._groups.data
        own = own_or_filler(step.micro_batches, group)
        batch = to_device(own.batch, self._backend)
        current = CurrentBatch(
            weight=sum(each.size for each in step.micro_batches) * group.size / step.size,
            is_filler=not step.micro_batches,
            collated=own,
            collate=on_copies(getattr(self._loader, "collate_fn", None)),
            originals=dict(zip(tensors_in(batch), tensors_in(own.batch), strict=False)),
        )
        vars(self._current).update(vars(current))
        return batch
