"""Counts the graphs that a device compiles during a run, and warns when there is no end to them."""

from anychip.contracts import Backend
from anychip.errors import warn

# Padded training and evaluation batches come in fewer shapes than this.
_EXPECTED = 24


class CompileWatch:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._before = backend.compilations() or 0
        self._warned = False

    def logs(self) -> dict[str, float]:
        count = self._backend.compilations()
        return {} if count is None else {"compilations": count - self._before}

    def check(self, steps: int) -> None:
        if not self._warned and (count := self.logs().get("compilations", 0)) > _EXPECTED:
            self._warned = True
            warn(
                f"The device has compiled {count} graphs in {steps} steps, and keeps compiling. Pad the inputs to "
                "fewer shapes (see the plan's 'padding'), and read no tensor during a step."
            )
