"""Tells the arguments and accelerate which device and rank this process has, so that they choose none themselves."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType, TorchDynamoPlugin

from anychip.contracts import Processes


def bind_device(args: object, device: torch.device) -> None:
    """Replace the device that the arguments took for themselves. One process drives one device."""
    vars(args).update(_setup_devices=device, _n_gpu=int(device != torch.device("cpu")))


def tell_accelerate(processes: Processes, device: torch.device) -> None:
    """Fill accelerate's process-wide state, which other libraries' trainers ask for their rank and to communicate.

    Left to itself it would choose its own device, and on a CPU take every process for the only one.
    """
    joined = processes.size > 1 and torch.distributed.is_available() and torch.distributed.is_initialized()
    AcceleratorState._reset_state(reset_partial_state=True)
    PartialState._shared_state.update(
        _cpu=device == torch.device("cpu"),
        backend=torch.distributed.get_backend() if joined else None,
        debug=False,
        device=device,
        distributed_type=DistributedType.MULTI_CPU if joined else DistributedType.NO,
        fork_launched=False,
        num_processes=processes.size,
        process_index=processes.rank,
        local_process_index=processes.local_rank,
    )
    # Asking for this one raises unless it was built. With `cpu` it starts no engine.
    AcceleratorState("no", cpu=True, dynamo_plugin=TorchDynamoPlugin(backend="no"), _from_accelerator=True)


class LazyDevice:
    """A base for arguments that find their device only when it is asked for."""

    _n_gpu = 0

    @cached_property
    def _setup_devices(self) -> torch.device:
        return self._find_device()

    def _find_device(self) -> torch.device:
        raise NotImplementedError

    @contextmanager
    def _without_device(self) -> Iterator[None]:
        bind_device(self, torch.device("cpu"))
        yield
        del self._setup_devices
