"""Finds this process's rank in the job."""

import os

import torch.distributed as dist

from anychip.contracts import Processes
from anychip.errors import SettingError, warn

_MPI = {
    "OMPI_COMM_WORLD_SIZE": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    "PMI_SIZE": ("PMI_RANK", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
}


def find_processes() -> Processes:
    """Read the ranks from the process group if there is one, else from the variables of torchrun or mpirun."""
    launchers = {"WORLD_SIZE": ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE"), **_MPI}
    size_name = next((name for name in launchers if os.environ.get(name)), "WORLD_SIZE")
    rank_name, local_rank_name, local_size_name = launchers[size_name]
    rank, size = _number(rank_name, 0), _number(size_name, 1)
    if dist.is_available() and dist.is_initialized():
        rank, size = dist.get_rank(), dist.get_world_size()
    elif size > 1 and size_name in _MPI and "MASTER_ADDR" not in os.environ:
        advice = "For one run in all of them, set MASTER_ADDR and MASTER_PORT."
        warn(f"{size_name} is {size}, but each process trains alone. {advice}")
        size = 1
    if size <= 1:
        return Processes()
    return Processes(
        rank=rank, size=size, local_rank=_number(local_rank_name, rank), local_size=_number(local_size_name, size)
    )


def _number(variable: str, default: int) -> int:
    text = os.environ.get(variable) or str(default)
    try:
        return int(text)
    except ValueError:
        raise SettingError(f"{variable} is {text!r}. Give a whole number, or unset it.") from None
