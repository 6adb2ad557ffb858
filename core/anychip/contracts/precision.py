"""How a forward pass is computed."""

from contextlib import AbstractContextManager, nullcontext


class Precision:
    """The base class is working fp32, so a variant overrides little."""

    #: Small gradients underflow, so the core scales the loss and skips the steps that overflow.
    needs_loss_scaling: bool = False
    #: The significant bits of its numbers, which set the tolerances of a check against the CPU. fp32 has 24, fp16
    #: has 11 and bf16 has 8; any other name is taken to have 4 unless this says more.
    significant_bits: int | None = None

    def autocast(self) -> AbstractContextManager[object]:
        """The context in which a forward pass runs. It may be entered again while it is active."""
        return nullcontext()
