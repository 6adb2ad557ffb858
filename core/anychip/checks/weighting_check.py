"""Finds by experiment how the losses of micro-batches must be weighted to give the loss of the full batch."""

import math
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace

import torch

from anychip.batching.tensors import Batch, example_count
from anychip.checks.cross_entropy_watch import CrossEntropyWatch
from anychip.checks.objective import Objective
from anychip.checks.padding_check import example_that_the_layout_pads, reads_padding
from anychip.checks.probe import PassFailed, Probe, decide
from anychip.checks.samples import Sample, collated_again, pooled, samples
from anychip.checks.weighting import Weighting, candidates


def find_weighting(objective: Objective, batches: Sequence[Batch]) -> Weighting | None:
    """All ranks call this, each with its batches that have labels. Gives `None` if no rank has any."""
    mesh = objective.placed.mesh
    everyone = mesh.data.all_gather_object(pooled(batches))
    if (batch := pooled([theirs for theirs in everyone if theirs is not None])) is None:
        return None
    collated = collated_again(batches, objective.collate, mesh)
    choices = candidates(collated.full if collated else batch, objective.label_names)
    padded_example = example_that_the_layout_pads(objective.placed, batches)

    def check(probe: Probe) -> Weighting:
        tried = [collated] if collated else samples(batch, choices[0].column, objective.label_rules)
        found = _best_fitting(probe, tried, choices)
        if found.exact and padded_example and reads_padding(probe, *padded_example):
            return replace(found, exact=False)
        return found

    return decide(objective, check, lambda found: found.exact)


def _best_fitting(probe: Probe, tried: Iterable[Sample], choices: list[Weighting]) -> Weighting:
    """The weighting under which the halves of the first usable sample give the full one, or else the closest."""
    likeliest, rules = choices[0], probe.objective.label_rules
    for sample in tried:
        watch = CrossEntropyWatch()
        around = watch.watching if rules.custom_loss else nullcontext
        try:
            results = [probe.measure(batch, around) for batch in (sample.full, *sample.halves)]
        except PassFailed:
            continue  # A fault that is not the sample's will show again, with its traceback, in the real step.
        watched = watch.weightings(sample.full, choices, len(results))
        likeliest = next(iter(watched), likeliest)
        if errors := _errors(probe, results, sample, [*watched, *choices]):
            fitting = (choice for choice in watched if errors.get(choice, math.inf) <= probe.tolerance)
            best = next(fitting, min(errors, key=errors.__getitem__))
            if sample.is_one_example:
                return best
            if errors[best] <= probe.tolerance:
                return replace(best, exact=True)
            # Taking a loss for a sum by mistake would scale the step, so that needs a clear case.
            means = [choice for choice in errors if choice.unit != "sum" or errors[choice] < 0.05]
            return replace(min(means, key=errors.__getitem__), exact=False)
    return likeliest


def _errors(
    probe: Probe, results: list[torch.Tensor], sample: Sample, choices: list[Weighting]
) -> dict[Weighting, float]:
    full, first, second = results
    if not probe.is_finite(*results) or probe.norm(full) == 0:
        return {}
    errors = {}
    for choice in choices:
        counts = [choice.count(half, example_count(half)) for half in sample.halves]
        if total := sum(counts):
            joined = choice.weight(counts[0], total) * first + choice.weight(counts[1], total) * second
            errors[choice] = probe.error(joined, full)
    return errors
