"""The engine that prepares, steps and saves, and `Runtime`, its front end for hand-written loops."""

from anychip.runtime.engine import active_backend
from anychip.runtime.runtime import Runtime, active_runtime

__all__ = ["Runtime", "active_backend", "active_runtime"]
