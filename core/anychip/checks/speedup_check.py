"""Finds by experiment which speed-ups leave the result of a pass as it is."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from anychip.batching.tensors import Batch, Columns, tensors_in, to_host
from anychip.checks.batch_kind import BatchKind
from anychip.checks.objective import Objective
from anychip.checks.padding_check import wanted_padding
from anychip.checks.probe import PassFailed, Probe
from anychip.checks.samples import samples
from anychip.contracts import Pass, Speedup

logger = logging.getLogger(__name__)

#: A run with less data than this many of the probe's samples would not win back the probe's time.
_FEWEST_SAMPLES = 20


@dataclass(frozen=True)
class SpeedupVerdicts:
    """Saved in checkpoints, so that a resumed run computes in the same way."""

    backend: str
    #: The kind of batch that was probed, if any was.
    kind: BatchKind | None
    #: For each speed-up, why it is not used, or `None`.
    refusals: dict[str, str | None]

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "SpeedupVerdicts":
        return cls(saved["backend"], saved["kind"] and BatchKind(**saved["kind"]), saved["refusals"])


def check_speedups(
    objective: Objective, speedups: Mapping[str, Speedup], batch: Batch, batches: float
) -> SpeedupVerdicts:
    """All ranks call this with one batch, of which the run has about `batches`."""
    backend = objective.placed.backend

    def refuse_all(reason: str) -> SpeedupVerdicts:
        return SpeedupVerdicts(backend.name, None, dict.fromkeys(speedups, reason))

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
    return SpeedupVerdicts(backend.name, kind, _refusals(Probe(objective), speedups, sample, how))


def _refusals(probe: Probe, speedups: Mapping[str, Speedup], sample: Columns, how: Pass) -> dict[str, str | None]:
    def results(names: Sequence[str]) -> list[torch.Tensor]:
        around = partial(applying, [speedups[name] for name in names], how)
        if probe.objective.training:
            return [probe.measure(sample, around)]
        return tensors_in(to_host(probe.run(probe.objective.predictions, sample, around)))

    def fault_of(names: Sequence[str]) -> str | None:
        try:
            found = results(names)
        except PassFailed as failure:
            return f"it failed on a few examples ({failure})"
        if [each.shape for each in found] != [each.shape for each in expected]:
            return "it changed the outputs' shapes"
        error = max(map(probe.error, found, expected), default=0.0)
        return (
            f"it changed the result on a few examples, by {error:.0e} of its size" if error > probe.tolerance else None
        )

    unusable: dict[str, str | None] = dict.fromkeys(speedups, "the loss could not be computed on a few examples")
    try:
        expected = results([])
    except PassFailed:
        return unusable
    if not probe.is_finite(*expected):
        return unusable
    # All together first, which is the only pass that most models need.
    if fault_of(list(speedups)) is None:
        return probe.world.broadcast_object({name: speedup.idle() for name, speedup in speedups.items()})
    refusals: dict[str, str | None] = {}
    for name, speedup in speedups.items():
        fault = fault_of([*(other for other, refusal in refusals.items() if refusal is None), name])
        refusals[name] = probe.world.broadcast_object(fault or speedup.idle())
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
