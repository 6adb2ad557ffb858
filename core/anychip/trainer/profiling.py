"""Runs the backend's profiler over the steps that `profile_steps` names."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path

from anychip.errors import SettingError, describe, warn
from anychip.runtime.step.phases import naming_phases
from anychip.trainer.binding import ArgumentBinding


class StepProfiler:
    def __init__(self, binding: ArgumentBinding, run_folder: Path, steps_done: int, max_steps: int) -> None:
        self._backend, self._trace = binding.engine.backend, ExitStack()
        wanted = binding.settings().profile_steps
        if wanted and wanted[0] > max_steps:
            raise SettingError(f"profile_steps begins at step {wanted[0]} of a run of {max_steps}. Give earlier steps.")
        self._steps = steps = range(max(wanted.start, steps_done + 1), min(wanted.stop, max_steps + 1))
        if steps:
            shown = f"{steps[0]}-{steps[-1]}"
            self._folder = run_folder / "profile" / f"steps-{shown}" / f"rank-{binding.engine.mesh.world.rank}"
            binding.plan.record("profile_steps", shown, f"each rank writes its trace in {self._folder.parent}")
        elif wanted:
            binding.plan.record("profile_steps", "none", f"the run is resumed after them, at step {steps_done}")

    def step(self, number: int) -> AbstractContextManager[None]:
        """Run the block as the step of this number, which counts from 1."""
        if self._steps and number == self._steps[0]:
            with self._sparing_the_run():
                self._folder.mkdir(parents=True, exist_ok=True)
                self._trace.enter_context(self._backend.profiling(self._folder))
        return self._traced(number) if number in self._steps else nullcontext()

    @contextmanager
    def _traced(self, number: int) -> Iterator[None]:
        with self._backend.span(f"step {number}"), naming_phases(self._backend.span):
            yield
        if number == self._steps[-1]:
            self.finish()

    def finish(self) -> None:
        """Write the trace, if one is being recorded."""
        with self._sparing_the_run():
            self._trace.close()

    @contextmanager
    def _sparing_the_run(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._steps = range(0)
            warn(f"The profiler failed ({describe(error)}). Training goes on without a trace in {self._folder}.")
