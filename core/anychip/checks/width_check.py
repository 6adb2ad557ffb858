"""Finds by experiment whether a loss reads its batch's width, and again whenever a step leaves the widths tried."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, reduce
from typing import Any, Literal

import torch

from anychip.batching.tensors import Batch, Columns, example_count, take_examples, tensor_columns
from anychip.batching.widths import Filling, Widths, widest, widths_of
from anychip.checks.objective import Objective
from anychip.checks.probe import PassFailed, Probe, decide
from anychip.checks.survey import Survey

#: A width this many times beyond those that were tried is tried too, so a run has only a few such checks.
_WIDER, _NARROWER = 1.25, 4.0
#: The settings of a model that may be widths at which it starts to compute in another way.
_THRESHOLDS = re.compile("position|window|top_?k|chunk|block|len|span|ctx|context|seq")


@dataclass(frozen=True)
class WidthVerdict:
    """Saved in checkpoints, so that a resumed run pads and checks in the same way."""

    #: "ignored" holds for the spans alone. "unknown" is for a loss that could not be computed at two widths.
    width_is: Literal["ignored", "read", "unknown"] = "ignored"
    #: For each dimension, the least and most that an example was padded from, and the most it was padded to.
    spans: dict[str, list[int]] = field(default_factory=dict)
    filling: Filling = field(default_factory=Filling)

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "WidthVerdict":
        return cls(saved["width_is"], saved["spans"], Filling(**saved["filling"]))

    @property
    def widens(self) -> bool:
        """Whether micro-batches need the step's width, and it is known how their collator would give it."""
        return self.width_is == "read" and bool(self.filling.values)

    @property
    def is_exact(self) -> bool:
        """Batches that were never seen padded, such as packed ones, have no padding that could have been read."""
        return self.width_is == "ignored" or self.widens or (self.width_is == "unknown" and not self.filling.values)


def check_widths(objective: Objective, survey: Survey, known: WidthVerdict) -> WidthVerdict:
    """Try the narrowest micro-batch of which `known` says nothing at the step's width. All ranks call this."""
    step = widest(each.widths for each in survey.summaries)
    config = getattr(objective.placed.model, "config", None)

    @cache
    def thresholds() -> set[int]:
        return set(_thresholds(config))

    def is_covered(name: str, width: int) -> bool:
        if width == step[name] or name not in known.spans:
            return width == step[name]
        low, longest, high = known.spans[name]
        if width < low / _NARROWER or step[name] > high * _WIDER:
            return False
        untried = (range(width, low), range(longest, width), range(high, step[name]))
        return not any(at in widths for widths in untried if widths for at in thresholds())

    for summary in sorted(survey.summaries, key=lambda each: sum(each.widths.values())):
        counts = summary.has_labels and summary.count
        if known.width_is == "ignored" and counts and not all(is_covered(*each) for each in summary.widths.items()):
            known = _tried(objective, survey, survey.fetch(summary), step, known)
    return known


def _thresholds(settings: object) -> Iterator[int]:
    is_config = hasattr(settings, "to_dict")
    for name, value in (settings if isinstance(settings, Mapping) else vars(settings) if is_config else {}).items():
        if type(value) is int and _THRESHOLDS.search(str(name)):
            yield value
        yield from _thresholds(value)


def _tried(objective: Objective, survey: Survey, batch: Columns, step: Widths, known: WidthVerdict) -> WidthVerdict:
    own = widths_of(batch)
    growing = {name: step[name] for name, width in own.items() if width < step[name]}
    columns = {
        name.rpartition(".")[0] for name in step if any(s.widths.get(name) != step[name] for s in survey.summaries)
    }
    filling = _filling(objective, survey, batch, columns, known.filling)

    def reads_width(probe: Probe) -> bool | None:
        # The longest example has had no padding yet, so it shows the most.
        for sample in (take_examples(batch, [_longest(batch, columns, filling)]), batch):
            try:
                narrow, wide = probe.measure(sample), probe.measure(filling.widen(sample, growing))
            except PassFailed:
                continue
            if 0 < probe.norm(narrow) < math.inf:
                return not probe.agree_in_each_weight(wide, narrow)
        return None

    reads = decide(objective, reads_width, lambda found: None if found is None else not found)
    spans = dict(known.spans)
    for name, width in growing.items():
        low, longest, high = spans.get(name, (own[name], own[name], width))
        is_joined = own[name] <= high * _WIDER and low <= width * _WIDER
        joined = [min(low, own[name]), max(longest, own[name]), max(high, width)]
        spans[name] = joined if is_joined else [own[name], own[name], width]
    return WidthVerdict("unknown" if reads is None else "read" if reads else "ignored", spans, filling)


def _filling(objective: Objective, survey: Survey, batch: Batch, columns: set[str], known: Filling) -> Filling:
    filling = replace(known, token=objective.padding_id)
    for each in survey.own:
        filling = filling.seen_in(each.batch, columns)
    filling = reduce(Filling.merged, survey.group.all_gather_object(filling))
    # Micro-batches of one example show no padding.
    if objective.collate is not None and (not filling.values or example_count(batch) == 1):
        filling = replace(filling, values={}).asked_of(objective.collate, batch, columns).merged(filling)
    return objective.placed.mesh.world.broadcast_object(filling)


def _longest(batch: Columns, columns: set[str], filling: Filling) -> int:
    size, tensors = example_count(batch), tensor_columns(batch)
    padded = [name for name in columns if "labels" not in name and len(tensors.get(name, ())) == size]
    lengths = (tensors[name].ne(filling.value(name)).flatten(1).sum(1) for name in padded)
    return int(sum(lengths, torch.zeros(size)).argmax())
