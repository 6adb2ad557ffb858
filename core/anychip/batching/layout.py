"""The arithmetic of a step: which of its rows go to which process, and in what pieces."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class StepLayout:
    #: The rows of one step, over all processes.
    step_rows: int
    #: The most rows in one forward pass.
    piece_rows: int
    processes: int
    #: Leave out a last step that has fewer rows.
    drop_last: bool = False

    @property
    def accumulation(self) -> int:
        return math.ceil(math.ceil(self.step_rows / self.processes) / self.piece_rows)

    def step_count(self, rows: int) -> int:
        return rows // self.step_rows if self.drop_last else math.ceil(rows / self.step_rows)

    def steps(self, rows: Iterable[T]) -> Iterator[list[T]]:
        return (step for step in chunks(rows, self.step_rows) if len(step) == self.step_rows or not self.drop_last)

    def pieces(self, step: Sequence[T], rank: int) -> list[list[T]]:
        """One process's pieces. Shares are consecutive, differ by at most a row, and may be empty."""
        share, extra = divmod(len(step), self.processes)
        start = rank * share + min(rank, extra)
        return list(chunks(step[start : start + share + (rank < extra)], self.piece_rows))


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk
