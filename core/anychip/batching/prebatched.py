"""Steps over batches that are made elsewhere. Each rank has its own, and they may run out unevenly."""

import math
from collections.abc import Iterator
from itertools import chain, islice

from anychip.batching.steps import MicroBatch, Step, StepSource, length
from anychip.batching.tensors import Batch, example_count


class PrebatchedSteps(StepSource):
    def _count(self) -> int | None:
        lengths = self.group.all_gather_object(length(self.loader))
        known = [batches for batches in lengths if batches is not None]
        return math.ceil(max(known) / self.layout.accumulation) if len(known) == len(lengths) else None

    def _start(self, epoch: int, skip: int) -> Iterator[Step]:
        steps = self._steps(iter(self.loader))
        while skip > 0 and (step := next(steps, None)):
            skip -= step.size
        return steps

    def _steps(self, batches: Iterator[Batch]) -> Iterator[Step]:
        batches = chain(batches)  # A loader's iterator may begin again when it is asked after its end.
        while True:
            own = [MicroBatch(batch, example_count(batch)) for batch in islice(batches, self.layout.accumulation)]
            if not (size := sum(self.group.all_gather_object(sum(each.size for each in own)))):
                return
            yield Step(own, size)
