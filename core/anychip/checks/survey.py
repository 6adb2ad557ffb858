"""Tells every rank the counts and widths of all micro-batches of a step, so that all decide alike what to check."""

from collections.abc import Sequence
from dataclasses import dataclass

from anychip.batching.steps import MicroBatch
from anychip.batching.tensors import Batch, example_count
from anychip.batching.widths import Widths, widths_of
from anychip.checks.candidates import likely_paddings
from anychip.checks.objective import Objective
from anychip.checks.weighting import Weighting, unlabelled


@dataclass(frozen=True)
class Summary:
    """One micro-batch, and where it is."""

    rank: int
    index: int
    has_labels: bool
    #: What it counts for under the weighting, and under each of its rivals.
    count: float
    rival_counts: list[float]
    widths: Widths
    paddings: list[tuple[str, int]]


class Survey:
    """All ranks make one together, with a single collective on the host."""

    def __init__(self, objective: Objective, own: Sequence[MicroBatch], weighting: Weighting) -> None:
        group, label_names = objective.placed.mesh.data, objective.label_names
        self.group, self.own = group, own
        summaries = [
            Summary(
                rank=group.rank,
                index=index,
                has_labels=not unlabelled(each.batch, label_names),
                count=weighting.count(each.batch, each.size),
                rival_counts=[rival.count(each.batch, each.size) for rival in weighting.rivals],
                # The examples of a flattened batch follow each other, without padding.
                widths=widths_of(each.batch) if example_count(each.batch) >= each.size else {},
                paddings=[] if weighting.paddings is None else likely_paddings([each.batch], objective.padding_id),
            )
            for index, each in enumerate(own)
        ]
        self.summaries = [summary for theirs in group.all_gather_object(summaries) for summary in theirs]

    def fetch(self, summary: Summary) -> Batch:
        """Bring one micro-batch to all ranks, which call this together."""
        batch = self.own[summary.index].batch if summary.rank == self.group.rank else None
        return self.group.broadcast_object(batch, summary.rank)
