"""The one object that each factory receives."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

    from anychip.contracts.backend import Backend, BackendSpec
    from anychip.contracts.collectives import Groups
    from anychip.contracts.request import Processes, Request
    from anychip.plan import Plan


@dataclass(frozen=True, kw_only=True)
class BackendContext:
    """For creating a backend."""

    spec: BackendSpec
    #: An instance of `spec.options`, filled from the user's `backend_options`.
    options: Any
    request: Request
    processes: Processes
    #: Record each automatic choice here: `plan.record(topic, value, reason)`.
    plan: Plan


@dataclass(frozen=True, kw_only=True)
class Context:
    """For creating a precision or collectives."""

    backend: Backend
    request: Request
    processes: Processes
    plan: Plan


@dataclass(frozen=True, kw_only=True)
class ShardingContext(Context):
    """For creating the parts that shard, once the processes can communicate."""

    groups: Groups


@dataclass(frozen=True, kw_only=True)
class SpeedupContext(Context):
    """For creating a speed-up."""

    model: torch.nn.Module
    training: bool
    #: Nothing but the loss is read from the model's output.
    loss_only: bool
