"""Steps over batches that are made elsewhere. Each process has its own, and they may run out unevenly."""

import math
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from anychip.batching.steps import Step, Steps, length
from anychip.batching.tensors import row_count


class PrebatchedSteps(Steps):
    def _count(self) -> int | None:
        lengths = self.group.all_gather_object(length(self.loader))
        known = [batches for batches in lengths if batches is not None]
        return math.ceil(max(known) / self.layout.accumulation) if len(known) == len(lengths) else None

    def _start(self, skip_rows: int) -> Iterator[Step]:
        steps = self._steps(iter(self.loader))
        while skip_rows > 0 and (step := next(steps, None)):
            skip_rows -= step.rows
        return steps

    def _steps(self, batches: Iterator[Any]) -> Iterator[Step]:
        batches = chain(batches)  # A loader's iterator may begin again when it is asked after its end.
        while True:
            pieces = list(islice(batches, self.layout.accumulation))
            piece_rows = [row_count(piece) for piece in pieces]
            if not (rows := sum(self.group.all_gather_object(sum(piece_rows)))):
                return
            yield Step(pieces, piece_rows, rows)
