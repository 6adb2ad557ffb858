"""This process's place in the job, and the checks that all processes make together."""

import os
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from anychip.contracts import Collectives, Processes
from anychip.errors import SettingError


def find_processes() -> Processes:
    """From the process group if there is one, else from torchrun's variables."""
    if dist.is_available() and dist.is_initialized():
        rank, size = dist.get_rank(), dist.get_world_size()
    else:
        rank, size = _number("RANK", 0), _number("WORLD_SIZE", 1)
    if size <= 1:
        return Processes()
    return Processes(
        rank=rank,
        size=size,
        local_rank=_number("LOCAL_RANK", rank),
        local_size=_number("LOCAL_WORLD_SIZE", size),
    )


def _number(variable: str, default: int) -> int:
    text = os.environ.get(variable) or str(default)
    try:
        return int(text)
    except ValueError:
        raise SettingError(f"{variable} is {text!r}. Give a whole number, or unset it.") from None


def require_agreement(group: Collectives, values: Mapping[str, Any]) -> None:
    """Raise the same error in every process if any of them has other values."""
    first, *others = group.all_gather_object(dict(values))
    for rank, theirs in enumerate(others, start=1):
        differences = [
            f"{name} is {first.get(name)} on rank 0 and {theirs.get(name)} on rank {rank}"
            for name in {**first, **theirs}
            if first.get(name) != theirs.get(name)
        ]
        if differences:
            raise SettingError(
                f"The processes disagree on the training: {'; '.join(differences[:5])}. "
                "Start every process with the same script, model, data and settings."
            )
