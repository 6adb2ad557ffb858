"""Finds by experiment how the losses of micro-batches must be weighted to give the loss of the full batch."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain

import torch

from anychip.batching.steps import MicroBatch
from anychip.batching.tensors import Batch, example_count, is_table
from anychip.checks.auxiliary_watch import AuxiliaryWatch
from anychip.checks.candidates import candidates, likely_paddings, may_count_by_class, without_padding
from anychip.checks.cross_entropy_watch import CrossEntropyWatch
from anychip.checks.objective import Objective
from anychip.checks.probe import PassFailed, Probe, decide
from anychip.checks.samples import Sample, collated_again, pooled, samples, telling_apart
from anychip.checks.survey import Survey
from anychip.checks.weighting import OVER_VALUES, Weighting
from anychip.checks.width_check import WidthVerdict, check_widths
from anychip.errors import warn

#: A loss that no weighting fits is taken for a sum if it is this close to one.
_NEARLY_A_SUM = 0.05
#: A rival that has tied is tried again once it differs this many times as much.
_FURTHER, _ROUNDING = 3, 1e-9
#: Rows also end in repeats by chance, and each value that is tried costs a probe.
_MOST_PADDINGS = 4
#: Padding is tried on a step's real examples, since a sample may have lost it.
_NO_FIRST_RIVALS = ("sum", *OVER_VALUES)


def probe_weighting(objective: Objective, batches: Sequence[Batch]) -> Weighting | None:
    """All ranks call this, each with its batches that have labels. Gives `None` if no rank has any."""
    mesh, padding_id = objective.placed.mesh, objective.padding_id
    pools = [each for each in mesh.data.all_gather_object(pooled(batches, padding_id)) if each is not None]
    if (batch := pooled(pools, padding_id)) is None:
        return None
    collated = collated_again(batches, objective.collate, mesh)
    custom_loss = objective.label_rules.custom_loss
    choices = candidates(collated.full if collated else batch, objective.label_names, custom_loss)
    # Only the collator can put a step's examples together, unless its batches are tables of them.
    may_mask_padding = custom_loss and not collated and is_table(batch, example_count(batch))
    if custom_loss:
        shown = mesh.data.all_gather_object(likely_paddings(batches, padding_id))
        choices += without_padding(list(dict.fromkeys(chain.from_iterable(shown)))[:_MOST_PADDINGS])

    def check(probe: Probe) -> Weighting:
        tried = [collated] if collated else samples(batch, choices[0].column, objective.label_rules)
        found = _best_fitting(probe, tried, choices)
        return replace(found, paddings=()) if may_mask_padding and found.exact else found

    return decide(objective, check, lambda found: found.exact)


def confirmed(objective: Objective, own: Sequence[MicroBatch], weighting: Weighting) -> tuple[Weighting, Survey]:
    """Survey a step, and try on its examples each rival that would weight it otherwise. All ranks call this."""
    while True:
        survey = Survey(objective, own, weighting)
        if (challenged := _with_rivals_for_padding(weighting, survey)) != weighting:
            weighting = challenged
            continue
        for number, rival in enumerate(weighting.rivals):
            shares = [(_share(each.rival_counts[number], each.count), each) for each in survey.summaries]
            shares = sorted((pair for pair in shares if not math.isnan(pair[0])), key=lambda pair: pair[0])
            spread = shares[-1][0] - shares[0][0] if shares else 0
            if spread > _FURTHER * rival.tied_at + _ROUNDING:
                extremes = [survey.fetch(summary) for _, summary in (shares[0], shares[-1])]
                tried = list(telling_apart(extremes, weighting, rival, objective.padding_id))
                rivals = (replace(rival, tied_at=spread), *(each for each in weighting.rivals if each != rival))
                check = partial(_settled, tried=tried, weighting=replace(weighting, rivals=rivals))
                weighting = decide(objective, check, lambda found: found.exact)
                break
        else:
            return weighting, survey


def _with_rivals_for_padding(weighting: Weighting, survey: Survey) -> Weighting:
    """A custom loss may mask padding by its value, which is known only once a step shows it."""
    known = weighting.paddings or ()
    shown = dict.fromkeys(padding for summary in survey.summaries for padding in summary.paddings)
    new = [padding for padding in shown if padding not in known][: _MOST_PADDINGS - len(known)]
    if not new:
        return weighting
    return replace(weighting, paddings=(*known, *new), rivals=(*weighting.rivals, *without_padding(new)))


def find_weighting(objective: Objective, batches: Sequence[Batch]) -> Weighting | None:
    """Find how to weight an evaluation's batches, and warn if no way is exact. All ranks call this."""
    if (found := probe_weighting(objective, batches)) is None:
        return None
    found, survey = confirmed(objective, [MicroBatch(batch, example_count(batch)) for batch in batches], found)
    if found.exact and check_widths(objective, survey, WidthVerdict()).width_is == "read":
        found = found.judged(False)
    if found.exact is False:
        warn(f"The evaluation loss is taken as {found}, but varies with the batches' size or padding.")
    return found


def _share(count: float, other: float) -> float:
    return count / (count + other) if count + other else math.nan


class _SampleResults:
    """The results of a sample and of its halves."""

    def __init__(self, probe: Probe, sample: Sample) -> None:
        self._probe, self._sample = probe, sample
        self._entropy, self._auxiliary = CrossEntropyWatch(), AuxiliaryWatch(probe.model)
        self._full, *self._halves = (probe.measure(batch, self._watching) for batch in (sample.full, *sample.halves))
        self.is_usable = probe.is_finite(self._full, *self._halves) and probe.norm(self._full) > 0
        self.balances_experts = any(probe.world.all_gather_object(self._auxiliary.is_in_the_loss))

    @contextmanager
    def _watching(self) -> Iterator[None]:
        objective = self._probe.objective
        by_class = may_count_by_class(self._sample.full, objective.label_names, objective.label_rules.custom_loss)
        with self._entropy.watching() if by_class else nullcontext(), self._auxiliary.watching():
            yield

    def watched(self, choices: Sequence[Weighting]) -> list[Weighting]:
        return self._entropy.weightings(self._sample.full, choices, passes=3)

    def _joined(self, choice: Weighting) -> torch.Tensor | None:
        if not (total := sum(counts := self._sample.counts(choice))):
            return None
        return choice.weight(counts[0], total) * self._halves[0] + choice.weight(counts[1], total) * self._halves[1]

    def error(self, choice: Weighting) -> float:
        return math.inf if (joined := self._joined(choice)) is None else self._probe.error(joined, self._full)

    def fits(self, choice: Weighting) -> bool:
        joined = self._joined(choice)
        return joined is not None and not self.balances_experts and self._probe.agree_in_each_weight(joined, self._full)

    def leaves_open(self, choice: Weighting) -> bool:
        """What the sample has none of may yet be what a further term of the loss is a mean over."""
        return self.fits(choice) or not any(self._sample.counts(choice))


def _compared(probe: Probe, sample: Sample) -> _SampleResults | None:
    try:
        return _SampleResults(probe, sample)
    except PassFailed:
        return None  # A fault that is not the sample's will show again, with its traceback, in the real step.


def _best_fitting(probe: Probe, tried: Iterable[Sample], choices: list[Weighting]) -> Weighting:
    """The weighting under which the halves of the first usable sample give the full one, or else the closest."""
    likeliest = choices[0]
    for sample in tried:
        if (compared := _compared(probe, sample)) is None:
            continue
        watched = compared.watched(choices)
        likeliest = next(iter(watched), likeliest)
        if not compared.is_usable:
            continue
        allowed = [each for each in (*watched, *choices) if each.unit != "sum" or _adds_up(probe, sample, compared)]
        fitting = [choice for choice in allowed if compared.fits(choice)]
        if sample.is_one_example or not fitting:
            closest = min((choice for choice in allowed if choice.is_usual), key=compared.error)
            return closest if sample.is_one_example else closest.judged(False)
        best = fitting[0] if fitting[0] in watched else min(fitting, key=lambda c: (not c.is_usual, compared.error(c)))
        # The watch saw how this column counts, so nothing is left to decide about it.
        others = [each for each in choices if each != best and not (best in watched and each.column == best.column)]
        rivals = tuple(each for each in others if each.unit not in _NO_FIRST_RIVALS and compared.leaves_open(each))
        evidence = f"{sample} and {probe.model_slice}" if probe.model_slice.left_out else str(sample)
        return replace(best, exact=True, rivals=rivals, evidence=evidence)
    return likeliest


def _adds_up(probe: Probe, sample: Sample, compared: _SampleResults) -> bool:
    """Taking a loss for a sum scales the result, so a second split must agree: ln 4 = ln 2 + ln 2 is chance."""
    summed = Weighting("sum")
    if compared.error(summed) > _NEARLY_A_SUM:
        return False
    if (other := sample.split_after_one()) is None:
        return True
    again = _compared(probe, other)
    return again is not None and (not again.is_usable or again.error(summed) <= _NEARLY_A_SUM)


def _settled(probe: Probe, tried: Sequence[Sample], weighting: Weighting) -> Weighting:
    """Decide between a weighting and its rivals on real examples."""
    if not tried:  # The two differed only in the padding that they counted.
        return weighting
    for sample in tried:
        if (compared := _compared(probe, sample)) is None or not compared.is_usable:
            continue
        if (best := next(filter(compared.fits, (weighting, *weighting.rivals)), None)) is None:
            return weighting.judged(False)
        rivals = tuple(each for each in weighting.rivals if each != best and compared.leaves_open(each))
        evidence = f"{weighting.evidence}, then {sample}"
        return replace(best, exact=True, rivals=rivals, tied_at=0.0, evidence=evidence, paddings=weighting.paddings)
    return weighting.judged(None)
