"""The chosen parts, assembled once, and the model and optimizer on them."""

from anychip.runtime.parts import active_backend
from anychip.runtime.runtime import Runtime

__all__ = ["Runtime", "active_backend"]
