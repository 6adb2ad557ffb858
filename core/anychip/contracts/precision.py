"""The precision contract."""

from contextlib import AbstractContextManager, nullcontext


class Precision:
    """Sets the number format of a forward pass. The base class implements fp32, so a subclass overrides little."""

    #: Small gradients underflow, so the core scales the loss and skips the steps that overflow.
    needs_loss_scaling: bool = False
    #: The format's significant bits, which set the tolerances of a check against the CPU. fp32 has 24, fp16
    #: has 11 and bf16 has 8; any other name is taken to have 4 unless this says more.
    significant_bits: int | None = None

    def autocast(self) -> AbstractContextManager[object]:
        """Return the context in which a forward pass runs. Such contexts may be nested."""
        return nullcontext()
