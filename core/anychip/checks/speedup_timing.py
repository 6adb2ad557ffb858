"""Times a real batch with and without speed-ups, on a device for which no gain has been measured."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from time import perf_counter

import torch

from anychip.batching.tensors import Batch, example_count
from anychip.checks.objective import Objective
from anychip.checks.probe import PassFailed, Probe
from anychip.checks.verification.preparation import first_examples
from anychip.contracts import Backend, Speedup
from anychip.layout.forward_scope import ContextFactory

#: A run of fewer batches might not win back the timing's passes.
FEWEST_BATCHES = 40
#: How many passes are timed each way, after one that warms up.
_TIMED_PASSES = 2
#: A smaller gain than this may be noise.
_CLEAR_GAIN = 1.1
_OUT_OF_MEMORY = "ran out of memory"


@dataclass(frozen=True)
class SpeedupTiming:
    names: list[str]
    examples: int
    #: The seconds of a pass on the slowest rank. A pass that failed has its reason instead.
    with_them: float | str
    without_them: float | str

    @property
    def they_win(self) -> bool:
        if isinstance(self.with_them, str):
            return False
        if isinstance(self.without_them, str):
            return self.without_them == _OUT_OF_MEMORY
        return self.with_them * _CLEAR_GAIN <= self.without_them

    def __str__(self) -> str:
        fast, plain = (
            each if isinstance(each, str) else f"took {1000 * each:,.1f} ms"
            for each in (self.with_them, self.without_them)
        )
        return f"a pass over {self.examples} examples {fast} with them, and {plain} without"


class _TimedProbe(Probe):
    def _surviving_bad_indices(self) -> ExitStack:
        """A real batch needs no such guard, which would slow every operation."""
        return ExitStack()

    def seconds(self, batch: Batch, around: ContextFactory) -> float | str:
        """Time one pass in the run's precision, or say why it failed."""
        backend, readings = self.placed.backend, []

        @contextmanager
        def timed() -> Iterator[None]:
            readings.append(_time_when_idle(backend))
            with around():
                yield
            readings.append(_time_when_idle(backend))

        try:
            self.run(self._pass, batch, timed)
        except PassFailed as failure:
            reason = _OUT_OF_MEMORY if failure.out_of_memory else f"failed ({failure})"
        else:
            return max(self.world.all_gather_object(readings[1] - readings[0]))
        self.placed.release_memory()  # Only here has the error let go of the pass's tensors.
        return reason

    def _pass(self, batch: Batch) -> None:
        if self.objective.training:
            self.objective.step_loss(batch).backward()
        else:
            self.objective.predictions(batch)


def time_speedups(
    objective: Objective, speedups: Mapping[str, Speedup], batch: Batch, ways: Sequence[ContextFactory]
) -> SpeedupTiming:
    """`ways` are the contexts of a pass with these speed-ups and without. All ranks call this, and get one answer."""
    probe, examples = _TimedProbe(objective, mixed=True), example_count(batch)

    def best(batch: Batch) -> list[float | str]:
        measures = [partial(probe.seconds, batch, around) for around in ways]
        found = [math.inf if isinstance(warm := measure(), float) else warm for measure in measures]
        # In turns, so that a device that warms up or slows down does so for both.
        for _ in range(_TIMED_PASSES):
            for side, measure in enumerate(measures):
                if not isinstance(so_far := found[side], str):
                    found[side] = latest if isinstance(latest := measure(), str) else min(so_far, latest)
        return found

    with ExitStack() as run:
        for speedup in speedups.values():
            run.enter_context(speedup.for_run())
        # A batch that fits in neither way will be split by the step too.
        while (times := best(first_examples(batch, examples))) == [_OUT_OF_MEMORY] * 2 and examples > 1:
            examples = math.ceil(examples / 2)
    return SpeedupTiming(sorted(speedups), examples, *times)


def _time_when_idle(backend: Backend) -> float:
    """Read the clock once the device has done all its work, which reading a new value from it waits for."""
    backend.end_step()
    torch.ones((), device=backend.device).item()
    return perf_counter()
