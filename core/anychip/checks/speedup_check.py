"""Finds by experiment which speed-ups leave the result of a pass as it is."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from anychip.batching.tensors import Batch, Columns, tensors_in, to_host
from anychip.checks.batch_kind import BatchKind
from anychip.checks.fp32_probe import Fp32Probe, needs_fp32_copies
from anychip.checks.model_slice import FULL_MODEL, ModelSlice
from anychip.checks.objective import Objective
from anychip.checks.padding_check import wanted_padding
from anychip.checks.probe import PassFailed, Probe, is_large
from anychip.checks.samples import samples
from anychip.checks.speedup_timing import SpeedupTiming
from anychip.contracts import Pass, Speedup
from anychip.layout.placed_model import PlacedModel

logger = logging.getLogger(__name__)

#: Creates the speed-ups for a model, or says for each why not. All ranks call it together.
SpeedupFactory = Callable[[nn.Module], Mapping[str, Speedup | str]]

#: A run with less data than this many of the probe's samples would not win back the probe's time.
_FEWEST_SAMPLES = 20
#: Exactness is shown in fp32. In the run's own types, only an error that rounding cannot explain is looked for.
_GROSS_ERROR = 0.25


@dataclass(frozen=True)
class SpeedupVerdicts:
    """Saved in checkpoints, so that a resumed run computes in the same way."""

    backend: str
    #: The kind of batch that was probed, if any was.
    kind: BatchKind | None
    #: For each speed-up, why the probe refused it, or `None`.
    refusals: dict[str, str | None]
    #: What `conditions_of` gave for the model that was probed.
    conditions: list[str] = field(default_factory=list)
    timing: SpeedupTiming | None = None

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "SpeedupVerdicts":
        kind, timing = saved["kind"], saved.get("timing")
        return cls(
            saved["backend"],
            kind and BatchKind(**kind),
            saved["refusals"],
            saved.get("conditions", []),
            timing and SpeedupTiming(**timing),
        )


def conditions_of(placed: PlacedModel) -> list[str]:
    """List how a run differs from one in fp32 on an unsharded model. A verdict holds only under the same conditions."""
    conditions = {
        placed.precision.name: placed.precision.name != "fp32",
        "half-precision or quantised weights": needs_fp32_copies(placed),
        "full sharding": placed.mesh.shards_models and placed.mesh.fully_shard,
        "tensor parallel": placed.mesh.tensor.size > 1,
    }
    return [name for name, holds in conditions.items() if holds]


def check_speedups(
    objective: Objective, speedups: Mapping[str, Speedup], create: SpeedupFactory, batch: Batch, batches: float
) -> SpeedupVerdicts:
    """All ranks call this with one batch, of which the run has about `batches`."""
    verdicts = partial(SpeedupVerdicts, objective.placed.backend.name, conditions=conditions_of(objective.placed))

    def refuse_all(reason: str) -> SpeedupVerdicts:
        return verdicts(None, dict.fromkeys(speedups, reason))

    if not isinstance(batch, Mapping):
        return refuse_all("a batch is not a dictionary, so nothing could be checked")
    padding, token = wanted_padding(objective.placed), objective.pad_token
    try:
        kind = BatchKind.of(batch, padding if token is None else replace(padding, token=token))
        sample = kind.sample(batch) if kind.fillers else next(samples(batch)).full
    except Exception:
        logger.debug("No sample could be taken from a batch", exc_info=True)
        return refuse_all("a batch cannot be split into examples, so nothing could be checked")
    if batches * _elements(batch) < _FEWEST_SAMPLES * _elements(sample):
        return refuse_all("the run is too short to win back the probe")
    how = Pass(may_skip_padding=bool(kind.fillers), trial=True)
    for model_slice in _slices(objective.placed):
        try:
            comparisons = _comparisons(objective, model_slice, speedups, create, sample, how)
        except PassFailed as failure:
            reason = f"the loss could not be computed on a few examples ({failure})"
        else:
            return verdicts(kind, _refusals(comparisons, list(speedups)))
    return verdicts(kind, dict.fromkeys(speedups, reason))


def _slices(placed: PlacedModel) -> list[ModelSlice]:
    """What to probe, until the loss can be computed on one. A full model is never copied to fp32 in a slice's place."""
    is_copied = needs_fp32_copies(placed)
    ends = ModelSlice.ends_of(placed.model) if is_copied or is_large(placed.model) else FULL_MODEL
    ends = placed.mesh.world.broadcast_object(ends)
    return [ends] if is_copied or not ends.left_out else [ends, FULL_MODEL]


class _SampleComparison:
    """Compares a probe's passes with speed-ups to its plain pass. Raises `PassFailed` if that one fails."""

    def __init__(
        self, probe: Probe, speedups: Mapping[str, Speedup | str], sample: Columns, how: Pass, where: str
    ) -> None:
        self.probe, self._sample, self._how, self._where = probe, sample, how, where
        self._speedups = {name: each for name, each in speedups.items() if isinstance(each, Speedup)}
        self._not_made = {name: each for name, each in speedups.items() if isinstance(each, str)}
        self._expected = self._results([])
        self.is_finite = probe.is_finite(*self._expected)

    def _results(self, names: Sequence[str]) -> list[torch.Tensor]:
        probe = self.probe
        around = partial(applying, [self._speedups[name] for name in names], self._how)
        if probe.objective.training:
            return [probe.measure(self._sample, around)]
        return tensors_in(to_host(probe.run(probe.objective.predictions, self._sample, around)))

    def fault_of(self, names: Sequence[str]) -> str | None:
        if refusal := next(filter(None, map(self._not_made.get, names)), None):
            return refusal
        try:
            found = self._results(names)
        except PassFailed as failure:
            return f"it failed {self._where} ({failure})"
        if [each.shape for each in found] != [each.shape for each in self._expected]:
            return "it changed the outputs' shapes"
        error = max(map(self.probe.error, found, self._expected), default=0.0)
        # fp16 may overflow in the plain pass too, which leaves nothing to compare.
        is_wrong = self.is_finite and error > self.probe.tolerance
        return f"it changed the result {self._where}, by {error:.0e} of its size" if is_wrong else None

    def idle(self, name: str) -> str | None:
        return self._speedups[name].idle()


def _comparisons(
    objective: Objective,
    model_slice: ModelSlice,
    speedups: Mapping[str, Speedup],
    create: SpeedupFactory,
    sample: Columns,
    how: Pass,
) -> list[_SampleComparison]:
    """One in fp32 that shows exactness and, if the run computes otherwise, one that shows that the real model runs."""
    placed, probe = objective.placed, Fp32Probe(objective, model_slice)
    own = speedups if probe.model is placed.model else create(probe.model)
    exact = _SampleComparison(probe, own, sample, how, "on a few examples")
    if not exact.is_finite:
        raise PassFailed("the result is not finite")
    if placed.precision.name == "fp32" and not needs_fp32_copies(placed):
        return [exact]
    real = Probe(objective, mixed=True, model_slice=model_slice)
    real.tolerance = _GROSS_ERROR
    return [exact, _SampleComparison(real, speedups, sample, how, "in the run's own precision")]


def _refusals(comparisons: Sequence[_SampleComparison], names: Sequence[str]) -> dict[str, str | None]:
    world = comparisons[0].probe.world

    def verdicts(tried: Sequence[str]) -> str | dict[str, str | None]:
        """The fault of these speed-ups together, or else for each whether it was idle."""
        idle: dict[str, str | None] = dict.fromkeys(tried)
        for comparison in comparisons:
            if fault := comparison.fault_of(tried):
                return fault
            idle = {name: idle[name] or comparison.idle(name) for name in tried}
        return world.broadcast_object(idle)

    # All together first, which is the only pass that most models need.
    if isinstance(together := verdicts(names), dict):
        return together
    refusals: dict[str, str | None] = {}
    for name in names:
        found = verdicts([*(other for other, refusal in refusals.items() if refusal is None), name])
        refusals[name] = found[name] if isinstance(found, dict) else found
    return refusals


@contextmanager
def applying(speedups: Sequence[Speedup], how: Pass) -> Iterator[None]:
    """Put speed-ups around one pass. The first is entered last, so that it wins where two replace the same thing."""
    with ExitStack() as stack:
        for speedup in reversed(speedups):
            stack.enter_context(speedup.for_pass(how))
        yield


def _elements(batch: Batch) -> int:
    return sum(tensor.numel() for tensor in tensors_in(batch))
