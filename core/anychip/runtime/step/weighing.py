"""Gives each micro-batch the weight under which a step's gradient is that of all its examples as one batch."""

from collections.abc import Sequence
from dataclasses import replace

from anychip.batching.prepared_loader import first_of_any_rank
from anychip.batching.steps import MicroBatch
from anychip.checks.objective import Objective
from anychip.checks.weighting import Weighting, unlabelled
from anychip.checks.weighting_check import find_weighting
from anychip.errors import warn
from anychip.plan import Plan
from anychip.runtime.step.findings import Findings

_REASONS = {
    True: "checked on a few examples: weighting micro-batches by it reproduces the full-batch gradient",
    False: "it depends on the whole batch or its padding, so the result varies with the micro-batches",
    None: "it could not be probed on a few examples, so each micro-batch is its own batch",
}


class Weigher:
    def __init__(self, objective: Objective, findings: Findings, plan: Plan) -> None:
        self._objective, self._findings, self._plan = objective, findings, plan
        self._group = objective.placed.mesh.data
        if findings.weighting is not None:
            plan.record("loss", str(findings.weighting), _REASONS[findings.weighting.exact])

    def labelled(self, own: Sequence[MicroBatch]) -> list[MicroBatch]:
        return [each for each in own if not unlabelled(each.batch, self._objective.label_names)]

    def set_up(self, own: Sequence[MicroBatch]) -> None:
        """Probe the loss if this step needs it. One that cannot be computed yet is probed again in the step."""
        if self._findings.weighting is None and not self._is_one_batch(own):
            found = find_weighting(self._objective, [each.batch for each in self.labelled(own)])
            if found is not None and found.exact is not None:
                self._adopt(found)

    def weigh(self, own: Sequence[MicroBatch]) -> list[MicroBatch]:
        """This rank's weighted micro-batches, or none if the step has no labels. All ranks call this.

        Fillers give every rank as many, since a forward pass may communicate.
        """
        group, labelled = self._group, self.labelled(own)
        if self._is_one_batch(own):
            return labelled
        if (weighting := self._weighting(labelled)) is None:
            return []
        counted = _counted(own, weighting)
        in_my_place = [len(counted) * (rank == group.rank) for rank in range(group.size)]
        total, with_labels, *lengths = group.sum_numbers([sum(n for _, n in counted), len(labelled), *in_my_place])
        if not (total and with_labels):
            return []
        weighted = [replace(each, weight=weighting.weight(count, total)) for each, count in counted]
        filler = weighted[0] if all(lengths) else first_of_any_rank(weighted, group)
        return weighted + ([replace(filler, weight=0.0)] if filler else []) * (int(max(lengths)) - len(weighted))

    def split(self, weighted: MicroBatch, most: int | None) -> list[MicroBatch]:
        """Split a micro-batch and its weight, for a limit that has fallen since. This does not communicate."""
        parts = weighted.split(most)
        if len(parts) == 1 or (weighting := self._weighting([weighted])) is None:
            return [weighted]
        counted = _counted(parts, weighting)
        total = sum(count for _, count in counted)
        return [replace(each, weight=weighted.weight * weighting.weight(count, total)) for each, count in counted]

    def _is_one_batch(self, own: Sequence[MicroBatch]) -> bool:
        return self._group.size == 1 and len(own) == 1

    def _weighting(self, labelled: Sequence[MicroBatch]) -> Weighting | None:
        """The weighting, which is probed now if no earlier step has needed it."""
        if self._findings.weighting is None and (found := find_weighting(self._objective, [m.batch for m in labelled])):
            self._adopt(found)
        return self._findings.weighting

    def _adopt(self, weighting: Weighting) -> None:
        self._findings.weighting = weighting
        self._plan.record("loss", str(weighting), _REASONS[weighting.exact])
        if not weighting.exact:
            warn(
                f"The loss is taken as {weighting}: {_REASONS[weighting.exact]}. For a result that no layout "
                "changes, take each step as one batch in one process."
            )


def _counted(micro_batches: Sequence[MicroBatch], weighting: Weighting) -> list[tuple[MicroBatch, float]]:
    return [(each, count) for each in micro_batches if (count := weighting.count(each.batch, each.size))]
