"""A backend: how it is advertised, and the device that it stands for."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

    from anychip.contracts.context import BackendContext

#: The version of the plugin API that this release provides. Older plugins keep working.
API_VERSION = 1


@dataclass(frozen=True)
class Availability:
    """A probe's answer. `reason` says what was found or, for a "no", what is missing and how to get it."""

    available: bool
    reason: str


@dataclass(frozen=True, kw_only=True)
class BackendSpec:
    name: str
    #: The available backend of highest priority is the default. The CPU has 0.
    priority: int
    #: Looks for the hardware, without importing torch or using the network.
    probe: Callable[[], Availability]
    #: The factory, or its import path as "package.module:name". An exception means that the backend is unusable.
    create: str | Callable[[BackendContext], Backend]
    #: The type of its torch device, where that is not its name.
    device_type: str | None = None
    #: A data class whose fields, each with a default, are the `backend_options` that it accepts.
    options: type | None = None
    #: Variables to set before torch loads, unless the user has set them.
    environment: Mapping[str, str] = field(default_factory=dict)
    #: The oldest plugin API that it works with.
    api_version: int = 1


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What the training loop must know about a device. The defaults are safe on any."""

    #: Optimizers may run with `fused=True`.
    fused_optimizers: bool = False
    #: Data loaders should pin the batches in host memory.
    pinned_memory: bool = False
    #: Batches may be copied to the device without waiting.
    non_blocking_copies: bool = False


class Backend:
    """One process's device. Creating it changes nothing process-wide; `activate` does that."""

    def __init__(self, context: BackendContext, device: torch.device, capabilities: Capabilities | None = None) -> None:
        self.name = context.spec.name
        self.device = device
        self.capabilities = capabilities or Capabilities()

    def activate(self) -> None:
        """Make process-wide settings, such as the current device. Called once by each `Runtime`."""

    def place(self, model: torch.nn.Module) -> None:
        """Move a model to the device, in place."""
        model.to(self.device)

    def move(self, tensor: torch.Tensor) -> torch.Tensor:
        """Copy one tensor of a batch to the device."""
        return tensor.to(self.device, non_blocking=self.capabilities.non_blocking_copies)

    def rng_state(self) -> Any:
        """The state of the device's own generator, as a tensor or plain data. `None` if it has none."""
        return None

    def set_rng_state(self, state: Any) -> None:
        """Restore what `rng_state` returned."""

    def __repr__(self) -> str:
        return f"<backend {self.name!r} on {self.device}>"
