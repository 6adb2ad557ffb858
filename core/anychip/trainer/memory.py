"""What to do when a pass runs out of memory: take fewer rows at a time, or say why that cannot help."""

import gc
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch

from anychip.batching import chunks, leaves, take_rows
from anychip.errors import AnychipError, describe, warn

if TYPE_CHECKING:
    from anychip.trainer.session import Session

T = TypeVar("T")

_SAVE_MEMORY = "gradient_checkpointing=True, bf16=True, LoRA, or zero_1=True or fully_shard=True on several devices"


class OutOfMemoryError(AnychipError, torch.OutOfMemoryError):
    """Whoever catches torch's own error catches this too."""


def is_out_of_memory(session: "Session", error: BaseException) -> bool:
    if isinstance(error, AnychipError):
        return False
    return isinstance(error, torch.OutOfMemoryError) or session.parts.backend.is_out_of_memory(error)


def outside_a_pass(session: "Session", error: Exception) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"{session.parts.backend.device} ran out of memory outside a forward or backward pass, where "
        f"auto_find_batch_size cannot help ({describe(error)}). Try a smaller batch, {_SAVE_MEMORY}."
    )


def _can_cut(batch: Any, rows: int) -> bool:
    """A collator that packs or pairs rows leaves no way to tell them apart."""
    arrays = [leaf for leaf in leaves(batch) if isinstance(leaf, torch.Tensor | np.ndarray) and leaf.ndim]
    return isinstance(batch, Mapping) and bool(arrays) and all(len(array) == rows for array in arrays)


class RowLimit:
    """The most rows in one pass of "training" or "evaluation". It is kept in the session, and so in checkpoints."""

    def __init__(self, session: "Session", stage: str) -> None:
        self._session, self._stage = session, stage
        self.retries = session.settings().auto_find_batch_size
        #: Set by whoever runs the passes, so that a failure knows what failed.
        self.in_hand: tuple[Any, int] = (None, 0)
        self._obstacle: str | None = None
        if self.rows is not None:
            session.plan.record(f"rows per {stage} pass", self.rows, "at most: more have run out of memory")

    @property
    def rows(self) -> int | None:
        return self._session.rows_that_fit.get(self._stage)

    def cut(self, batch: Any, rows: int) -> list[tuple[Any, int]]:
        if self.rows is None or rows <= self.rows or not _can_cut(batch, rows):
            return [(batch, rows)]
        return [(take_rows(batch, chosen, rows), len(chosen)) for chosen in chunks(range(rows), self.rows)]

    def run(self, attempt: Callable[[], T], undo: Callable[[], None]) -> T:
        """Call `attempt` until it fits. If it may be repeated, the processes then agree on the limit."""
        if not self.retries or self._obstacle is not None:
            return self._until_it_fits(attempt, undo)
        failure = None
        try:
            result = self._until_it_fits(attempt, undo)
        except OutOfMemoryError as error:
            failure = error
        reports = self._session.parts.groups.world.all_gather_object((failure, self.rows))
        if first := failure or next((theirs for theirs, _ in reports if theirs), None):
            raise first
        if limits := [rows for _, rows in reports if rows]:
            self._lower(min(limits))
        return result

    def _until_it_fits(self, attempt: Callable[[], T], undo: Callable[[], None]) -> T:
        while True:
            try:
                return attempt()
            except Exception as error:
                if not is_out_of_memory(self._session, error):
                    raise
                if (why := self._why_not_smaller()) is not None:
                    device = self._session.parts.backend.device
                    raise OutOfMemoryError(f"{device} ran out of memory ({describe(error)}). {why}") from error
            # Only here has the error let go of the failed pass's tensors.
            undo()
            gc.collect()
            self._session.parts.backend.release_memory()
            self._lower(-(-self.in_hand[1] // 2))

    def _lower(self, rows: int) -> None:
        if rows != self.rows:
            self._session.rows_that_fit[self._stage] = rows
            self._session.plan.record(f"rows per {self._stage} pass", rows, "at most: more have run out of memory")
            warn(f"Out of memory, so {self._stage} goes on {rows} rows at a time.")

    def find_obstacle(self, communicates: Callable[[], bool]) -> None:
        """A pass in which the processes wait for each other cannot be repeated by one of them."""
        parts = self._session.parts
        if parts.new_model_parallel is not None:
            self._obstacle = "under tensor parallel or full sharding the processes are in the middle of a collective"
        elif self.retries and parts.groups.world.size > 1 and communicates():
            self._obstacle = "the model or its loss communicates with the other processes"
        if self.retries and self._obstacle:
            self._session.plan.record(f"out of memory in {self._stage}", "ends the job", self._obstacle)

    def _why_not_smaller(self) -> str | None:
        batch, rows = self.in_hand
        lower = "Lower per_device_eval_batch_size."
        if self._stage == "training":
            lower = "Lower per_device_train_batch_size and raise gradient_accumulation_steps, for the same result."
        if rows == 1:
            flag = "so auto_find_batch_size cannot help"
            return f"Even one row{_size_of(batch)} does not fit, {flag}. Shorten the rows, or try {_SAVE_MEMORY}."
        obstacle = self._obstacle or (None if _can_cut(batch, rows) else "the collator's batch cannot be cut by rows")
        if obstacle is not None:
            return f"auto_find_batch_size cannot redo this pass, since {obstacle}. {lower}"
        return None if self.retries else f"Set auto_find_batch_size=True to redo such a pass in pieces. Or: {lower}"


def _size_of(batch: Any) -> str:
    if isinstance(batch, Mapping) and isinstance(ids := batch.get("input_ids"), torch.Tensor):
        return f" of {ids.shape[-1]} tokens"
    shapes = [tuple(leaf.shape[1:]) for leaf in leaves(batch) if isinstance(leaf, torch.Tensor)]
    return f" of shape {max(shapes, key=np.prod)}" if shapes else ""
