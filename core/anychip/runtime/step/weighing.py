"""Gives each micro-batch the weight and width with which a step's gradient is that of its examples as one batch."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from anychip.batching.prepared_loader import first_of_any_rank
from anychip.batching.steps import MicroBatch
from anychip.batching.widths import Widths, widest, widths_of
from anychip.checks.objective import Objective
from anychip.checks.survey import Survey
from anychip.checks.weighting import Weighting, unlabelled
from anychip.checks.weighting_check import confirmed, probe_weighting
from anychip.checks.width_check import WidthVerdict, check_widths
from anychip.errors import warn
from anychip.plan import Plan
from anychip.runtime.step.findings import Findings

_REASONS = {
    False: "it depends on the whole batch or its padding, so the result varies with the micro-batches",
    None: "it could not be probed on a few examples, so each micro-batch is its own batch",
}
_WIDTH_REASONS = {
    "ignored": "checked: padding an example left its gradient as it was",
    "read": "the loss reads the padding or the width: padding an example changed its gradient",
    "unknown": "not checked, since the loss could not be computed with more padding",
}


class Weigher:
    def __init__(self, objective: Objective, findings: Findings, plan: Plan) -> None:
        self._objective, self._findings, self._plan = objective, findings, plan
        self._group = objective.placed.mesh.data
        self._record()

    def labelled(self, own: Sequence[MicroBatch]) -> list[MicroBatch]:
        return [each for each in own if not unlabelled(each.batch, self._objective.label_names)]

    def set_up(self, own: Sequence[MicroBatch]) -> None:
        """Probe the loss if this step needs it. One that cannot be computed yet is probed again in the step."""
        if self._is_one_batch(own):
            return
        if (found := self._findings.weighting) is not None:
            self._adopt(found, self._findings.widths)  # A resumed run warns again.
        elif (found := self._probed(self.labelled(own))) is not None and found.exact is not None:
            self._adopt(found, WidthVerdict())
        if self._findings.weighting is not None:
            self._checked(own, self._findings.weighting)

    def weigh(self, own: Sequence[MicroBatch]) -> list[MicroBatch]:
        """This rank's weighted micro-batches, or none if the step has no labels. All ranks call this.

        Fillers give every rank as many, since a forward pass may communicate.
        """
        group, labelled = self._group, self.labelled(own)
        if self._is_one_batch(own):
            return labelled
        if (weighting := self._weighting(labelled)) is None:
            return []
        weighting, survey = self._checked(own, weighting)
        if (widths := self._findings.widths) and widths.widens:
            # Padding may add labels that count, or move a first one to where it is predicted.
            own = self._widened(list(own), widest(each.widths for each in survey.summaries))
            survey = Survey(self._objective, own, weighting)
        counted = [each for each in survey.summaries if each.count]
        if not (counted and any(each.has_labels for each in survey.summaries)):
            return []
        total, lengths = math.fsum(each.count for each in counted), Counter(each.rank for each in counted)
        weighted = [
            replace(own[s.index], weight=weighting.weight(s.count, total)) for s in counted if s.rank == group.rank
        ]
        filler = weighted[0] if len(lengths) == group.size else first_of_any_rank(weighted, group)
        return weighted + ([replace(filler, weight=0.0)] if filler else []) * (max(lengths.values()) - len(weighted))

    def split(self, weighted: MicroBatch, most: int | None) -> list[MicroBatch]:
        """Split a micro-batch and its weight, for a limit that has fallen since. This does not communicate."""
        parts = weighted.split(most)
        if len(parts) == 1 or (weighting := self._weighting([weighted])) is None:
            return [weighted]
        if self._group.size == 1:  # A step of one batch has not been surveyed.
            weighting, _ = self._checked(parts, weighting)
        parts = self._widened(parts, widths_of(weighted.batch))  # They may have been collated again.
        counted = [(each, count) for each in parts if (count := weighting.count(each.batch, each.size))]
        total = sum(count for _, count in counted)
        return [replace(each, weight=weighted.weight * weighting.weight(count, total)) for each, count in counted]

    def _widened(self, own: list[MicroBatch], widths: Widths) -> list[MicroBatch]:
        if (verdict := self._findings.widths) is None or not verdict.widens:
            return own
        return [replace(each, batch=verdict.filling.widen(each.batch, widths)) for each in own]

    def _probed(self, labelled: Sequence[MicroBatch]) -> Weighting | None:
        return probe_weighting(self._objective, [each.batch for each in labelled])

    def _is_one_batch(self, own: Sequence[MicroBatch]) -> bool:
        return self._group.size == 1 and len(own) == 1

    def _weighting(self, labelled: Sequence[MicroBatch]) -> Weighting | None:
        """The weighting, which is probed now if no earlier step has needed it."""
        if self._findings.weighting is None and (found := self._probed(labelled)):
            self._adopt(found, WidthVerdict())
        return self._findings.weighting

    def _checked(self, own: Sequence[MicroBatch], weighting: Weighting) -> tuple[Weighting, Survey]:
        """Survey the step, and check again wherever it differs from what was probed."""
        weighting, survey = confirmed(self._objective, own, weighting)
        if (widths := self._findings.widths) and weighting.exact:
            widths = check_widths(self._objective, survey, widths)
            weighting = (
                weighting if widths.is_exact else weighting.judged(None if widths.width_is == "unknown" else False)
            )
        if (weighting, widths) != (self._findings.weighting, self._findings.widths):
            self._adopt(weighting, widths)
        return weighting, survey

    def _adopt(self, weighting: Weighting, widths: WidthVerdict | None) -> None:
        self._findings.weighting, self._findings.widths = weighting, widths
        self._record()
        if not weighting.exact:
            warn(
                f"The loss is taken as {weighting}: {_reason(weighting)}. For a result that no layout "
                "changes, take each step as one batch in one process."
            )

    def _record(self) -> None:
        if (weighting := self._findings.weighting) is not None:
            self._plan.record("loss", str(weighting), _reason(weighting))
        if (widths := self._findings.widths) and widths.spans:
            name, (low, _, high) = min(widths.spans.items(), key=lambda item: ("input_" not in item[0], item[0]))
            reason = f"{_WIDTH_REASONS[widths.width_is]} ({name.rpartition('.')[0]} from {low} to {high} wide)"
            self._plan.record("micro-batch width", "the step's" if widths.widens else "its own", reason)


def _reason(weighting: Weighting) -> str:
    if not weighting.exact:
        return _REASONS[weighting.exact]
    checked = f"checked on {weighting.evidence}: weighting micro-batches by it reproduces the full-batch gradient"
    return checked + "; others fit too, so a step on which they differ is checked again" * bool(weighting.rivals)
