"""How a forward pass is computed."""

from contextlib import AbstractContextManager, nullcontext


class Precision:
    """The base class is working fp32, so a variant overrides little."""

    #: Small gradients underflow, so the core scales the loss and skips the steps that overflow.
    needs_loss_scaling: bool = False

    def autocast(self) -> AbstractContextManager[object]:
        """The context in which a forward pass runs. It may be entered again while it is active."""
        return nullcontext()
