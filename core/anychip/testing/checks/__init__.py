"""The checks. Each takes a `Job`, and returns what it found or raises a `Fault`."""

from __future__ import annotations

from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from anychip.runtime import Runtime

#: The relative error that a device in fp32 may have after a few steps.
TOLERANCE = 5e-3
#: So that no variable of the environment changes what a check means.
_PLAIN = {
    "precision": "fp32",
    "zero_1": False,
    "tensor_parallel_size": 1,
    "fully_shard": False,
    "verify": False,
    "speedups": False,
}


class Fault(Exception):
    """The backend is wrong."""


class Skip(Exception):
    """The check cannot be made here."""


def require(condition: object, fault: str) -> None:
    if not condition:
        raise Fault(fault)


@dataclass(frozen=True)
class Job:
    backend: str | None
    case: str
    #: An empty folder, the same for all processes.
    folder: Path
    #: Goes back with the result.
    data: dict[str, Any] = field(default_factory=dict)

    def runtime(self, **changes: Any) -> Runtime:
        runtime: Runtime = import_module("anychip.runtime").Runtime(**{"backend": self.backend, **_PLAIN, **changes})
        return runtime
