"""Steps over a stream. The ranks pool its examples, so a step is the same set however they arrive."""

from collections.abc import Iterator
from itertools import chain, islice, zip_longest

import torch
from torch.utils.data import DataLoader, TensorDataset

from anychip.batching.step_layout import StepLayout
from anychip.batching.steps import Collate, Example, Loader, Origin, Step, StepSource, length, loader_like
from anychip.batching.tensors import map_tensors, same_values
from anychip.contracts import Collectives
from anychip.errors import warn
from anychip.randomness import RngState, restoring_rng, rng_state, set_rng_state

_ENDED = object()


def stream_loader(loader: Loader, **changes: object) -> Loader:
    """Make a loader whose workers start afresh for each epoch, since a resume cannot rebuild what they would keep."""
    return loader_like(loader, persistent_workers=False, **changes)


class StreamedSteps(StepSource):
    loader: Loader

    def __init__(
        self, loader: Loader, layout: StepLayout, group: Collectives, collate: Collate, split: bool | None
    ) -> None:
        super().__init__(loader, layout, group)
        self._collate = collate
        # Workers take turns by steps, the one unit that no layout changes.
        self._reader = stream_loader(loader, batch_size=layout.step_size, collate_fn=list, pin_memory=False)
        #: The global generators as the stream sees them. Kept apart from the model's, it can be replayed alone.
        self._rng: RngState | None = None
        #: Whether each rank has its own part of the data, or all have all of it. `None` until the examples tell.
        self.split = False if group.size == 1 else split

    def _count(self) -> int | None:
        lengths = self.group.all_gather_object(length(self.loader.dataset))
        known = [count for count in lengths if count is not None]
        if len(known) < len(lengths):
            return None
        if self.split is None:
            with restoring_rng():
                self._open()
            self._rng = None
            self.split = self.split or len(set(known)) > 1
        return self.layout.step_count(sum(known) if self.split else known[0])

    def note(self) -> tuple[str, str] | None:
        if self.group.size == 1:
            return None
        if self.split:
            return "a stream in parts", "the ranks' streams differ, so all are read and their examples pooled"
        return "one stream", "the ranks' streams begin alike, or dispatch_batches is set; rank 0 reads for all"

    def own_state(self) -> RngState:
        return {**super().own_state(), "stream": self._rng, "split": (self.group.size, self.split)}

    def set_own_state(self, state: RngState) -> None:
        super().set_own_state(state)
        self._rng = state.get("stream")
        ranks, split = state.get("split", (0, None))
        if self.split is None and ranks == self.group.size:
            self.split = split

    def _examples(self, batches: Iterator[list[Example]]) -> Iterator[Example]:
        while True:
            with restoring_rng():
                if self._rng is not None:
                    set_rng_state(self._rng)
                batch = next(batches, None)
                self._rng = rng_state()
            if batch is None:
                return
            yield from batch

    def _start(self, epoch: int, skip: int) -> Iterator[Step]:
        examples = self._pooled(self._open())
        next(islice(examples, skip, skip), None)
        return map(self._step, self.layout.steps(examples))

    def _step(self, examples: list[Example]) -> Step:
        own = self.layout.micro_batches(examples, self.group.rank)
        return Step([Origin(each, self._collate).micro_batch() for each in own], len(examples))

    def _open(self) -> Iterator[Example]:
        """Open this rank's stream. The first time, compare its first examples with the other ranks'."""
        if self.split or (self.split is False and self.group.rank == 0):
            return self._examples(iter(self._reader))
        if self.split is False:
            _draw_as_a_loader_does()
            return iter(())
        # With rank 0's generators, a stream that shuffles or augments still gives every rank the same examples.
        # The rank's own stay as they are, since they may have been seeded apart on purpose.
        with restoring_rng():
            set_rng_state(self.group.broadcast_object(rng_state()))
            examples = self._examples(iter(self._reader))
            self._rng = rng_state()
        _draw_as_a_loader_does()
        first = _cloned(islice(examples, self.layout.step_size))
        everyone = self.group.all_gather_object(first)
        self.split = not all(same_values(everyone[0], theirs) for theirs in everyone[1:])
        if self.split and getattr(self.loader.dataset, "_distributed", None) is None:
            warn(
                "The ranks' streams begin differently, so each is taken as its own part of the data. If each holds "
                "all the data, shuffled or augmented without a seed, every rank uses every example: seed it, "
                "or set accelerator_config={'dispatch_batches': True}."
            )
        return chain(first, examples)

    def _pooled(self, examples: Iterator[Example]) -> Iterator[Example]:
        """All ranks' examples, in the same order on every rank."""
        if self.group.size == 1:
            yield from examples
            return
        reads = self.split or self.group.rank == 0
        at_once = self.layout.examples_per_rank if self.split else self.layout.step_size
        while any(parts := self.group.all_gather_object(_cloned(islice(examples, at_once)) if reads else [])):
            # Taking turns restores the order of a stream that was dealt out in turns.
            yield from (each for each in chain(*zip_longest(*parts, fillvalue=_ENDED)) if each is not _ENDED)


def _draw_as_a_loader_does() -> None:
    """Move torch's generator on as starting any loader does, so that later draws are those of the stock Trainer."""
    iter(DataLoader(TensorDataset(torch.empty(0))))


def _cloned(examples: Iterator[Example]) -> list[Example]:
    """Clone examples before they are sent, since a view would take all of its base tensor along."""
    return [map_tensors(torch.clone, example) for example in examples]
