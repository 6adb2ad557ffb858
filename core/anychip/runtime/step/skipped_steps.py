"""Warns of steps that were skipped, and stops a run whose steps are never finite."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from anychip.errors import AnychipError, warn
from anychip.layout.loss_scale import LossScale
from anychip.runtime.step.update import StepVerdict


@dataclass
class SkipCounts:
    """The fields are keys of a checkpoint's manifest."""

    skipped_steps: int = 0
    failures_in_a_row: int = 0


def is_past_overflow(loss_scale: LossScale | None) -> bool:
    """Whether gradients that are not finite are a fault. While a loss scale finds its level, they are how it works."""
    return loss_scale is None or loss_scale.scale < 1


class SkipWatch:
    """`on_read` is given each step's loss and gradient norm once they are on the host."""

    def __init__(
        self,
        counts: SkipCounts,
        limit: int,
        loss_scale: LossScale | None,
        on_read: Callable[[float, float], None] = lambda loss, norm: None,
    ) -> None:
        self._counts, self._limit, self._loss_scale, self._on_read = counts, limit, loss_scale, on_read
        #: The steps that a lazy device has run since it was last read.
        self.unread: list[StepVerdict] = []
        #: Raises if an update has spoilt the weights. The step that is watched sets it.
        self.check_weights: Callable[[], None] = lambda: None

    def add(self, verdict: StepVerdict) -> None:
        self.unread.append(verdict)
        if verdict.is_read:
            self.catch_up()

    def add_unlabelled(self) -> None:
        self._counts.skipped_steps += 1
        warn("A step was skipped, since all its labels are -100.")

    def catch_up(self) -> None:
        unread, self.unread = self.unread, []
        for verdict in unread:
            loss, norm = verdict.values.cpu().tolist()
            self._on_read(loss, norm)
            self._count(loss, norm)

    def _count(self, loss: float, norm: float) -> None:
        counts = self._counts
        if math.isfinite(loss) and math.isfinite(norm):
            counts.failures_in_a_row = 0
            return
        counts.skipped_steps += 1
        if is_past_overflow(self._loss_scale) or not math.isfinite(loss):
            self.check_weights()
            counts.failures_in_a_row += 1
            warn("A step was skipped, since its loss or gradients are not finite.")
        if counts.failures_in_a_row >= self._limit:
            raise self.never_finite()

    def never_finite(self) -> AnychipError:
        return AnychipError(
            f"The loss or gradients were not finite in {self._counts.failures_in_a_row} steps in a row, none of which "
            "changed the weights. Lower the learning rate, check the data for NaN, or train in fp32. "
            "max_nonfinite_steps sets the limit."
        )
