"""What the user asked for. Plugins see this, never the training arguments."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Request:
    """`Runtime`'s keywords, after the arguments, the environment and the defaults have filled them in."""

    backend: str | None = None
    precision: str = "fp32"
    zero_1: bool = False
    tensor_parallel_size: int = 1
    tensor_parallel_plan: Mapping[str, str] | None = None
    fully_shard: bool = False
    verify: bool | str = "auto"
    speedups: bool | tuple[str, ...] | None = None
    backend_options: Mapping[str, Any] = field(default_factory=dict)
    #: The type of torch device that the arguments insist on, which selects the backend.
    device_type: str | None = None
    #: The process-group backend that the arguments name, such as "gloo".
    transport: str | None = None
    #: How long a collective waits for the other processes.
    timeout_seconds: int = 1800


@dataclass(frozen=True, kw_only=True)
class DataParallelOptions:
    """The user's tuning of data parallel. `None` leaves the choice to the implementation."""

    find_unused_parameters: bool | None = None
    bucket_megabytes: int | None = None
    broadcast_buffers: bool | None = None
    static_graph: bool | None = None


@dataclass(frozen=True, kw_only=True)
class Processes:
    """This process's place among those that the launcher started."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1


@dataclass(frozen=True, kw_only=True)
class ArgumentSpec:
    """A vendor's name for a training argument."""

    name: str
    #: Turns the argument's value, when it is present and not `None`, into fields of `Request`.
    meaning: Callable[[Any], Mapping[str, Any]]
    #: The type of its value, for the command line.
    type: type = bool
    #: What becomes of it, for the plan, where that is not a plain request.
    note: str = ""
