"""Finds by experiment how a loss may be cut into pieces."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch

from anychip.batching import map_tensors, row_count
from anychip.checks.criteria import CriterionWatch
from anychip.checks.samples import LabelRules, Sample, samples
from anychip.checks.weighting import Weighting, candidates

logger = logging.getLogger(__name__)

#: The relative error in fp32 is below 1e-5 when cutting is exact, and above 1e-4 when it is not.
_TOLERANCE = 5e-5
_HALF_PRECISION_TOLERANCE = 5e-2

Measure = Callable[[Any], torch.Tensor]


def tolerance(half_precision: bool) -> float:
    return _HALF_PRECISION_TOLERANCE if half_precision else _TOLERANCE


def find_weighting(
    measure: Measure, batch: Any, label_names: Sequence[str], rules: LabelRules, *, half_precision: bool
) -> Weighting:
    """The weighting under which two pieces of `batch` give the whole, or else the closest.

    `measure` gives a batch's loss, or gradients, as a vector.
    """
    choices = candidates(batch, label_names)
    likeliest = choices[0]
    for sample in samples(batch, choices[0].column, rules):
        watch = CriterionWatch()
        try:
            with watch.watching() if rules.custom_loss else nullcontext():
                results = [measure(map_tensors(torch.clone, b)).double() for b in (sample.whole, *sample.pieces)]
            watched = watch.weightings(sample.whole, choices, len(results))
            errors = _errors(results, sample, [*watched, *choices])
        except Exception:
            # A fault that is not the sample's will show again, with its traceback, in the real step.
            logger.debug("The loss could not be computed on a sample", exc_info=True)
            continue
        likeliest = next(iter(watched), likeliest)
        if errors:
            fitting = (choice for choice in watched if errors.get(choice, math.inf) <= tolerance(half_precision))
            best = next(fitting, min(errors, key=errors.__getitem__))
            if sample.one_row:
                return best
            if errors[best] <= tolerance(half_precision):
                return replace(best, exact=True)
            # Taking a loss for a sum by mistake would scale the step, so that needs a clear case.
            means = [choice for choice in errors if choice.unit != "sum" or errors[choice] < 0.05]
            return replace(min(means, key=errors.__getitem__), exact=False)
    return likeliest


def _errors(results: list[torch.Tensor], sample: Sample, choices: list[Weighting]) -> dict[Weighting, float]:
    whole, *pieces = results
    if not all(result.isfinite().all() for result in (whole, *pieces)) or not whole.any():
        return {}
    errors = {}
    for choice in choices:
        counts = [choice.count(piece, row_count(piece)) for piece in sample.pieces]
        if total := sum(counts):
            joined = sum(choice.share(count, total) * piece for count, piece in zip(counts, pieces, strict=True))
            errors[choice] = float((joined - whole).norm() / whole.norm())
    return errors
