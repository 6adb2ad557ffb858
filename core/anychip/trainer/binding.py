"""Connects training arguments to a runtime, so that whoever reads them reads the truth."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from accelerate.utils import DistributedType

from anychip import discovery
from anychip.arguments.choices import Choices
from anychip.arguments.keywords import merge
from anychip.arguments.reading import argument_choices
from anychip.arguments.renamed import RECORD
from anychip.contracts import ArgumentSpec, Processes
from anychip.errors import warn
from anychip.plan import Plan
from anychip.runtime.parts import Parts
from anychip.runtime.runtime import Runtime, parts_of, runtime_for
from anychip.trainer.upstream import bind_device

#: On a class that `adapt` made, the class that it was made from.
ORIGINAL = "_anychip_original"


def vendor_arguments() -> list[ArgumentSpec]:
    return [found.offer for found in discovery.collect("anychip_arguments", ArgumentSpec).offers]


def choose_runtime(args: Any, given: Runtime | None, current: Runtime | None, plan: Plan) -> Runtime:
    """A given runtime's keywords win, and the arguments fill in those that it left open."""
    wanted = argument_choices(args, vendor_arguments())
    keywords = parts_of(given).explicit if given else Choices()
    explicit = merge(keywords, wanted)
    for name, choice in wanted.items():
        winner = explicit.get(name) or explicit.get("backend")
        if winner is not None and winner.value != choice.value:
            outcome = f"{choice.source} asks for {choice.value!r}, but {winner.source} wins with {winner.value!r}"
            plan.record(f"{name} in the arguments", "overruled", outcome)
            warn(f"{outcome[0].upper()}{outcome[1:]}.")
    return next((r for r in (current, given) if r and _serves(parts_of(r), explicit)), None) or runtime_for(explicit)


def _serves(parts: Parts, explicit: Choices) -> bool:
    """Whether a runtime already is what these choices would make."""
    asked = {**vars(parts.request), **{name: choice.value for name, choice in parts.choices.items()}}
    found = {"backend": parts.backend.name, "device_type": parts.backend.device.type}
    agrees = all(choice.value in (asked.get(name), found.get(name)) for name, choice in explicit.items())
    return agrees and parts.explicit.keys() <= explicit.keys()


class ProcessState:
    """What scripts and transformers read from `args.distributed_state`, in place of accelerate's global."""

    def __init__(self, processes: Processes, device: torch.device | None, barrier: Callable[[], None]) -> None:
        self.device = device
        self.num_processes = processes.size
        self.process_index = processes.rank
        self.local_process_index = processes.local_rank
        self.is_main_process = processes.rank == 0
        self.is_last_process = processes.rank == processes.size - 1
        self.is_local_main_process = processes.local_rank == 0
        self.use_distributed = processes.size > 1
        # accelerate's name for plain data parallel that implies no vendor's library.
        self.distributed_type = DistributedType.MULTI_CPU if processes.size > 1 else DistributedType.NO
        self.wait_for_everyone = barrier

    @contextmanager
    def _first(self, goes_first: bool) -> Iterator[None]:
        if not goes_first:
            self.wait_for_everyone()
        yield
        if goes_first:
            self.wait_for_everyone()

    def main_process_first(self) -> Any:
        return self._first(self.is_main_process)

    def local_main_process_first(self) -> Any:
        return self._first(self.is_local_main_process)

    def __deepcopy__(self, copies: object) -> "ProcessState":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle of the arguments keeps the facts, and loads without anychip.
        return SimpleNamespace, (), {name: value for name, value in vars(self).items() if not callable(value)}


def bind(args: Any, parts: Parts) -> None:
    bind_device(args, parts.backend.device)
    args.distributed_state = ProcessState(parts.processes, parts.backend.device, parts.groups.world.barrier)
    if parts.processes.size > 1:
        args.local_rank = parts.processes.local_rank
        # Each piece's loss is its own mean, weighted afterwards; the stock correction would count twice.
        args.average_tokens_across_devices = False


class _Unsaved(str):
    """A secret that can be used, and is `None` in a pickle."""

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return type(None), ()


def portable_copy(args: Any) -> Any:
    """The arguments as they are pickled beside a model: without anychip's classes, and without tokens."""
    plain: Any = object.__new__(next(cls for cls in type(args).__mro__ if not cls.__module__.startswith("anychip.")))
    vars(plain).update(vars(args), hub_token=args.hub_token and _Unsaved(args.hub_token), push_to_hub_token=None)
    vars(plain).pop(RECORD, None)
    return plain
