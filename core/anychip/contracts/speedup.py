"""A faster way to compute a pass, with the same gradient."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Pass:
    #: The batch's padding is like that on which the speed-up was tried, so padded positions need not be computed.
    may_skip_padding: bool
    #: A comparison on a few short rows: take every short cut, whether or not it pays at this size.
    trial: bool = False


class Speedup:
    """One model's speed-up. The core uses it only after it has given the same result on a few rows."""

    def for_run(self) -> AbstractContextManager[object]:
        """The context of a whole training or evaluation, for process-wide settings."""
        return nullcontext()

    def for_pass(self, how: Pass) -> AbstractContextManager[object]:
        """The context of one forward and backward pass. Outside it the model must be as it was."""
        return nullcontext()

    def idle(self) -> str | None:
        """Why it had nothing to do in the latest pass, which then proves nothing about it."""
        return None
