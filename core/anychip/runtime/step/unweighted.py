"""Stands in for the `Weigher` where the front end scales each micro-batch's loss for the full step."""

from collections.abc import Sequence
from dataclasses import replace

from anychip.batching.prepared_loader import first_of_any_rank
from anychip.batching.steps import MicroBatch
from anychip.runtime.step.weighing import Weigher


class UnweightedSum(Weigher):
    """Losses add up over a rank's micro-batches and are averaged over the ranks, as under plain data parallel."""

    def set_up(self, own: Sequence[MicroBatch]) -> None:
        """Nothing is probed."""

    def weigh(self, own: Sequence[MicroBatch]) -> list[MicroBatch]:
        group = self._group
        counts, labelled = zip(*group.all_gather_object((len(own), len(self.labelled(own)))), strict=True)
        if not any(labelled):
            return []
        filler = own[0] if all(counts) else first_of_any_rank(own, group)
        fillers = [replace(filler, weight=0.0)] * (max(counts) - len(own)) if filler else []
        return [replace(each, weight=1 / group.size) for each in own] + fillers
