"""Finds whether a pass waits for other ranks, as a loss does that gathers negatives or metrics."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from anychip.batching.tensors import Batch
from anychip.checks.objective import Objective
from anychip.checks.probe import PassFailed, Probe
from anychip.checks.samples import collated_again, samples


class _CollectiveWatch(TorchDispatchMode):
    saw_one = False

    def __torch_dispatch__(self, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None) -> Any:
        self.saw_one = self.saw_one or "c10d" in getattr(func, "namespace", "")
        return func(*args, **(kwargs or {}))


def communicates(objective: Objective, batch: Batch) -> bool:
    """All ranks call this with the same batch."""
    probe, watch = Probe(objective, mixed=True), _CollectiveWatch()  # type: ignore[no-untyped-call]
    sample = collated_again([batch], objective.collate, objective.placed.mesh) or next(samples(batch), None)
    with suppress(PassFailed):
        probe.measure(sample.halves[0] if sample else batch, lambda: watch)
    return any(probe.world.all_gather_object(watch.saw_one))
