"""A run's place in its data, from which a resumed run reads the same examples with the same random draws."""

from collections.abc import Iterator
from dataclasses import dataclass

from anychip.batching.steps import Step, StepSource
from anychip.contracts import Backend
from anychip.randomness import RngState, rng_state, set_rng_state


@dataclass
class Position:
    """How much of the data has been trained on. The fields are keys of a checkpoint's manifest."""

    epoch: int = 0
    #: The steps and the examples that are done in that epoch.
    steps: int = 0
    rows: int = 0


class DataCursor:
    """Reads steps from a position on. `resumed` is the generators' state in the checkpoint, if there is one."""

    def __init__(
        self, source: StepSource, backend: Backend, position: Position, resumed: RngState | None = None
    ) -> None:
        self.source = source
        self.position = position
        self.resumed = resumed or {}
        #: The step that was read ahead, or `None` at the end of an epoch.
        self.upcoming: Step | None = None
        self._backend = backend
        self._remaining: Iterator[Step] = iter(())
        #: The host's generators before the epoch's order was drawn, and before the upcoming step was loaded.
        self._marks = {name: self.resumed.get(name) for name in ("epoch_start", "before_read_ahead")}

    def state(self) -> RngState:
        """What a checkpoint keeps beside the global generators."""
        return {**self._marks, "own": self.source.own_state()}

    def restore_generators(self) -> None:
        """Set all generators as they were when the checkpoint was written."""
        self._set_generators(self.resumed)

    def open_epoch(self, *, read_ahead: bool) -> Iterator[Step]:
        """Open the rest of the epoch. In a resumed one, each random draw is made from the state it first had."""
        resumed = self.resumed if self.position.rows else {}
        self.resumed = {}
        self._set_generators(resumed.get("epoch_start"))
        self._marks["epoch_start"] = self._generators()
        self._remaining = self.source.epoch(self.position.epoch, self.position.rows)
        if read_ahead:
            self._set_generators(resumed.get("before_read_ahead"))
            self.read_ahead()
        self._set_generators(resumed)
        return self._remaining

    def read_ahead(self) -> None:
        self._marks["before_read_ahead"] = self._generators() if self.source.may_draw() else None
        self.upcoming = next(self._remaining, None)

    def advance(self, step: Step) -> None:
        self.position.steps += 1
        self.position.rows += step.size

    def end_epoch(self) -> None:
        self.position = Position(self.position.epoch + 1)

    def _generators(self) -> RngState:
        return {**rng_state(), "own": self.source.own_state()}

    def _set_generators(self, state: RngState | None) -> None:
        if state:
            set_rng_state(state, self._backend)
            self.source.set_own_state(state.get("own", {}))
