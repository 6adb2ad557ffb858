"""Steps over a stream. The processes pool its rows, so a step is the same set however they arrive."""

from collections.abc import Iterator
from itertools import chain, islice, zip_longest
from typing import Any

import torch
from torch.utils.data import DataLoader

from anychip.batching.layout import StepLayout
from anychip.batching.steps import Collate, Step, Steps, length, loader_like
from anychip.batching.tensors import map_tensors, same_values
from anychip.contracts import Collectives
from anychip.errors import warn
from anychip.randomness import RngState, restoring_rng, rng_state, set_rng_state

_ENDED = object()


def stream_loader(loader: DataLoader[Any], **changes: Any) -> DataLoader[Any]:
    """Its workers start afresh for each epoch: a resumed run could not rebuild what earlier ones left in them."""
    return loader_like(loader, persistent_workers=False, **changes)


class StreamedSteps(Steps):
    def __init__(
        self,
        loader: DataLoader[Any],
        layout: StepLayout,
        group: Collectives,
        collate: Collate,
        split: bool | None,
    ) -> None:
        super().__init__(loader, layout, group)
        self._collate = collate
        # Workers take turns by whole steps, the one unit that no layout changes.
        self._reader = stream_loader(loader, batch_size=layout.step_rows, collate_fn=list, pin_memory=False)
        #: The global generators as the stream sees them. Apart from the model's, it can be replayed alone.
        self._rng: RngState | None = None
        #: Whether each process has its own part of the data, or all have the whole. `None` until rows tell.
        self.split = False if group.size == 1 else split

    def _count(self) -> int | None:
        lengths = self.group.all_gather_object(length(self.loader.dataset))
        known = [rows for rows in lengths if rows is not None]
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
            return "a stream in parts", "the processes' streams differ, so all are read and their rows pooled"
        return (
            "one stream",
            "the processes' streams begin alike, or dispatch_batches is set; rank 0 reads for all",
        )

    def own_state(self) -> dict[str, Any]:
        return {**super().own_state(), "stream": self._rng, "split": (self.group.size, self.split)}

    def set_own_state(self, state: dict[str, Any]) -> None:
        super().set_own_state(state)
        self._rng = state.get("stream")
        processes, split = state.get("split", (0, None))
        if self.split is None and processes == self.group.size:
            self.split = split

    def _rows(self, batches: Iterator[list[Any]]) -> Iterator[Any]:
        while True:
            with restoring_rng():
                if self._rng is not None:
                    set_rng_state(self._rng)
                batch = next(batches, None)
                self._rng = rng_state()
            if batch is None:
                return
            yield from batch

    def _start(self, skip_rows: int) -> Iterator[Step]:
        rows = self._pooled(self._open())
        next(islice(rows, skip_rows, skip_rows), None)
        return map(self._step, self.layout.steps(rows))

    def _step(self, rows: list[Any]) -> Step:
        pieces = self.layout.pieces(rows, self.group.rank)
        return Step([self._collate(piece) for piece in pieces], [len(piece) for piece in pieces], len(rows))

    def _open(self) -> Iterator[Any]:
        """This process's stream. The first time, its first rows are compared with the other processes'."""
        if self.split is not None:
            return self._rows(iter(self._reader)) if self.split or self.group.rank == 0 else iter(())
        # With equal generators, a stream that shuffles or augments still gives every process the same rows.
        set_rng_state(self.group.broadcast_object(rng_state()))
        rows = self._rows(iter(self._reader))
        first = _detached(islice(rows, self.layout.step_rows))
        everyone = self.group.all_gather_object(first)
        self.split = not all(same_values(everyone[0], theirs) for theirs in everyone[1:])
        if self.split and getattr(self.loader.dataset, "_distributed", None) is None:
            warn(
                "The processes' streams begin differently, so each is taken as its own part of the data. If each is "
                "the whole, shuffled or augmented without a seed, every row is used once by each process: seed it, "
                "or set accelerator_config={'dispatch_batches': True}."
            )
        return chain(first, rows)

    def _pooled(self, rows: Iterator[Any]) -> Iterator[Any]:
        """All rows, in the same order in every process."""
        if self.group.size == 1:
            yield from rows
            return
        reads = self.split or self.group.rank == 0
        share = -(-self.layout.step_rows // self.group.size) if self.split else self.layout.step_rows
        while any(parts := self.group.all_gather_object(_detached(islice(rows, share)) if reads else [])):
            # Taking turns restores the order of a stream that was dealt out in turns.
            yield from (row for row in chain(*zip_longest(*parts, fillvalue=_ENDED)) if row is not _ENDED)


def _detached(rows: Iterator[Any]) -> list[Any]:
    """A row that is a view would take the whole tensor behind it to the other processes."""
    return [map_tensors(torch.clone, row) for row in rows]
