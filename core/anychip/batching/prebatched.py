"""Steps over batches that are made elsewhere. Each rank has its own, and they may run out unevenly."""

import math
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from anychip.batching.regrouped import remembered_examples
from anychip.batching.step_layout import StepLayout
from anychip.batching.steps import Collate, MicroBatch, Origin, Step, StepSource, length
from anychip.batching.tensors import Batch, example_count
from anychip.contracts import Collectives


class PrebatchedSteps(StepSource):
    def __init__(
        self, loader: Iterable[Batch], layout: StepLayout, group: Collectives, collate: Collate | None = None
    ) -> None:
        """`collate` is the loader's, if that attaches all examples to a batch that cannot be sliced."""
        super().__init__(loader, layout, group)
        self._collate = collate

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
            own = list(islice(batches, self.layout.accumulation))
            if not (size := sum(self.group.all_gather_object(sum(map(example_count, own))))):
                return
            yield Step(list(map(self._micro_batch, own)), size)

    def _micro_batch(self, batch: Batch) -> MicroBatch:
        if self._collate and (examples := remembered_examples(batch)):
            return MicroBatch(batch, len(examples), origin=Origin(examples, self._collate))
        return MicroBatch(batch, example_count(batch))
