"""The precision contract."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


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

    def convert(self, model: torch.nn.Module) -> None:
        """Replace modules in place, before the model is sharded. Called once for each model and `Runtime`.

        Parameters must keep their names. Outside `autocast()` the new modules must compute as the old ones did,
        since the core's checks of a loss need full precision. Modules that an earlier `Runtime` has converted for
        this precision must be taken over as they are.
        """

    def after_step(self, model: torch.nn.Module) -> None:
        """Bring scaling factors and the like up to date. Called after each optimizer step that was not skipped."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint must keep, as tensors and plain data. It must be the same on every rank.

        A skipped step is undone by loading what this returned after the step before. Keep state here and not in
        buffers, which a checkpoint of adapters leaves out.
        """
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned. Its tensors may have been moved to the host."""
