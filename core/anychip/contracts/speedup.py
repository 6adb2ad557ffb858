"""The contract for speed-ups: faster ways to compute a pass, with the same gradient."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Pass:
    """Tells a speed-up what it may do in one forward and backward pass."""

    #: The batch is padded like the one that the speed-up was probed on, so padded positions need not be computed.
    may_skip_padding: bool
    #: This pass is the probe, on a few short examples. Apply every optimization, even if it does not pay at this size.
    trial: bool = False


class Speedup:
    """Speeds up one model. The core uses it only after a probe on a few examples has matched the plain result."""

    def for_run(self) -> AbstractContextManager[object]:
        """Return the context of a complete training or evaluation, for process-wide settings."""
        return nullcontext()

    def for_pass(self, how: Pass) -> AbstractContextManager[object]:
        """Return the context of one forward and backward pass. Leaving it must restore the model."""
        return nullcontext()

    def idle(self) -> str | None:
        """Say why the speed-up did nothing in the latest pass, or return `None`. An idle probe proves nothing."""
        return None
