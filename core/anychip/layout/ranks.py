"""Finds this process's rank in the job, whichever launcher started it."""

import os
import re
from dataclasses import dataclass, field

import torch.distributed as dist

from anychip import discovery
from anychip.contracts import Processes
from anychip.errors import BackendError, SettingError, warn

#: Each launcher's names for torchrun's variables. One may start another, so the innermost comes first.
_LAUNCHERS = (
    ("WORLD_SIZE", "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)
#: How other launchers name a process's number, or their count. Not just any rank, since LoRA has one too.
_ANY_RANK = re.compile(
    r"RANK|ALPS_APP_PE|(\w+_)?(PROCID|RANKID|(WORLD|GLOBAL|LOCAL|NODE|PROCESS|TASK|NAMESPACE|PMIX?|MPI|HOROVOD)_RANK)"
)
_ANY_SIZE = re.compile(r"(\w+_)?(WORLD_SIZE|HOROVOD_SIZE|FLUX_JOB_SIZE)")
_TO_JOIN = "For one run in all of them, use torchrun or set RANK, WORLD_SIZE, LOCAL_RANK, MASTER_ADDR and MASTER_PORT."


@dataclass(frozen=True)
class _Launch:
    """What one launcher says about this process."""

    #: The variable that gave the size.
    source: str
    size: int
    rank: int | None
    local_rank: int | None
    local_size: int | None
    #: MASTER_ADDR and MASTER_PORT, where the launcher implies them.
    address: dict[str, str] = field(default_factory=dict)


def find_processes() -> Processes:
    """Read the ranks from the process group if there is one, else from the launcher. Warn of unconnected copies."""
    launches = _launches()
    if dist.is_available() and dist.is_initialized():
        launches.insert(0, _Launch("the process group", dist.get_world_size(), dist.get_rank(), None, None))
    if not launches or launches[0].size <= 1:
        _warn_if_not_alone(launches)
        return Processes()
    # A job's script may export some of torchrun's variables, and leave the rest to the launcher.
    first = launches[0]
    alike = [each for each in launches if each.size == first.size]
    if (rank := next((each.rank for each in alike if each.rank is not None), None)) is None or rank >= first.size:
        raise SettingError(
            f"{first.source} is {first.size}, but this process has no rank below that. Start the job with torchrun, "
            f"give each process its RANK, or unset {first.source} to run alone."
        )
    alike = [each for each in alike if each.rank in (rank, None)]
    for name, value in (item for each in alike for item in each.address.items()):
        os.environ.setdefault(name, value)
    if first.source in ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE") and "MASTER_ADDR" not in os.environ:
        advice = "For one run in all of them, set MASTER_ADDR and MASTER_PORT."
        warn(f"{first.source} is {first.size}, but each process trains alone. {advice}")
        return Processes()
    nodes = _number("GROUP_WORLD_SIZE") or first.size  # How many torchruns take part.
    outside = (each for each in launches[1:] if each.source != "WORLD_SIZE")
    if outer := next((each for each in outside if each.size > nodes), None):
        warn(f"{outer.source} is {outer.size}, but not all of those have joined this run, so each trains a copy.")
    return Processes(
        rank=rank,
        size=first.size,
        local_rank=next((each.local_rank for each in alike if each.local_rank is not None), rank),
        local_size=next((each.local_size for each in alike if each.local_size), first.size),
    )


def _launches() -> list[_Launch]:
    offered = discovery.collect("anychip_processes", Processes)
    for plugin, failure in offered.failures.items():
        raise BackendError(f"This process's rank is not known, since {plugin} {failure}")
    launches = [_Launch("The launcher's count of processes", **vars(found.offer)) for found in offered.offers]
    for size, rank, local_rank, local_size in _LAUNCHERS:
        if count := _number(size):
            launches.append(_Launch(size, count, _number(rank), _number(local_rank), _number(local_size)))
    return [*launches, *_srun()]


def _srun() -> list[_Launch]:
    """Describe a job step. A batch script is none, and under `srun --pty` only one task has anything to do."""
    step = _number("SLURM_STEP_ID")
    source = "SLURM_STEP_NUM_TASKS" if step is None or "SLURM_STEP_NUM_TASKS" in os.environ else "SLURM_NTASKS"
    # Slurm numbers its own steps, such as salloc's shell, from the top of 32 bits.
    if not (size := _number(source)) or (step or 0) >= 2**31 or "SLURM_PTY_PORT" in os.environ:
        return []
    counts = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))  # As in "4(x2),3".
    tasks = [int(count) for count, nodes in counts for _ in range(int(nodes or 1))]
    local_size = dict(enumerate(tasks)).get(_number("SLURM_NODEID") or 0)
    # The first of "gpu[03-04,07],big1" is gpu03.
    host = re.sub(r"\[(\w+)[^]]*]", r"\1", os.environ.get("SLURM_STEP_NODELIST", "")).partition(",")[0]
    if local_size == size or _number("SLURM_NNODES") == 1:
        host = "127.0.0.1"
    # Steps may share a node, so each has its own port, below those that Linux hands out.
    port = 20000 + ((_number("SLURM_JOB_ID") or 0) * 101 + (step or 0)) % 10000
    address = {"MASTER_ADDR": host, "MASTER_PORT": str(port)} if host else {}
    return [_Launch(source, size, _number("SLURM_PROCID"), _number("SLURM_LOCALID"), local_size, address)]


def _warn_if_not_alone(launches: list[_Launch]) -> None:
    numbers = {name: int(value) for name, value in sorted(os.environ.items()) if re.fullmatch(r"\d{1,9}", value)}
    signs = [(each.source, each.size) for each in launches if each.size > 1]
    signs += [(name, size) for name, size in numbers.items() if size > 1 and _ANY_SIZE.fullmatch(name)]
    signs += [(name, rank) for name, rank in numbers.items() if rank > 0 and _ANY_RANK.fullmatch(name)]
    for name, value in signs[:1]:
        warn(f"{name} is {value}, so a launcher has started several processes, but each trains alone. {_TO_JOIN}")


def _number(variable: str) -> int | None:
    text = os.environ.get(variable)
    try:
        return int(text) if text else None
    except ValueError:
        raise SettingError(f"{variable} is {text!r}. Give a whole number, or unset it.") from None
