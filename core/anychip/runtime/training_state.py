"""Saves and restores everything beside the weights that a run needs in order to go on."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from anychip.checkpoints import files
from anychip.checkpoints.folders import read_manifest
from anychip.checkpoints.optimizer_state import ShardedOptimizer, regrouped
from anychip.errors import CheckpointError
from anychip.randomness import rng_state
from anychip.runtime.parts import Parts
from anychip.runtime.updater import Updater


def gather_training_state(
    parts: Parts, updater: Updater | None, scheduler: Any, more_rng: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """The contents of each file, by name. All processes call this, and rank 0 gets it all."""
    world = parts.groups.world
    generators = world.all_gather_object({**rng_state(parts.backend), **(more_rng or {})})
    contents = {files.rng_file(Path(), rank, world.size).name: state for rank, state in enumerate(generators)}
    if updater is not None:
        contents[files.OPTIMIZER] = _sharded(parts, updater).whole_state_dict(keep=world.rank == 0)
    if scheduler is not None:
        contents[files.SCHEDULER] = scheduler.state_dict()
    if parts.loss_scale is not None:
        contents[files.LOSS_SCALE] = parts.loss_scale.state_dict()
    return contents


def write_training_state(contents: Mapping[str, Any], folder: Path) -> None:
    for name, content in contents.items():
        # Through a Python file, a full disk is an OSError.
        with (folder / name).open("wb") as file:
            torch.save(content, file)


def open_checkpoint(parts: Parts, folder: Path) -> dict[str, Any] | None:
    """The manifest of a checkpoint that every process can read. Otherwise all raise the same error."""
    manifest, problem = None, None
    try:
        manifest = read_manifest(folder)
    except CheckpointError as error:
        problem = str(error)
    problems = parts.groups.world.all_gather_object(problem)
    if problem := next(filter(None, problems), None):
        where = "" if all(problems) else " Only some processes see this: use a file system that all nodes share."
        raise CheckpointError(problem + where)
    return manifest


def load_training_state(parts: Parts, folder: Path, updater: Updater | None, scheduler: Any) -> dict[str, Any] | None:
    """Restore the optimizer, the scheduler and the loss scale. Returns the generators' state, not yet set."""
    scheduler_state = files.load(folder / files.SCHEDULER) if scheduler is not None else None
    if updater is not None:
        saved = files.load(folder / files.OPTIMIZER)
        origins = _sharded(parts, updater).load_whole_state_dict(saved)
        scheduler_state = scheduler_state and regrouped(scheduler_state, origins, len(saved["param_groups"]))
    if scheduler is not None:
        scheduler.load_state_dict(scheduler_state)
    if parts.loss_scale is not None and (folder / files.LOSS_SCALE).exists():
        parts.loss_scale.load_state_dict(files.load(folder / files.LOSS_SCALE))
    return files.load_rng(folder, parts.groups.world.rank, parts.groups.world.size)


def _sharded(parts: Parts, updater: Updater) -> ShardedOptimizer:
    return ShardedOptimizer(updater.optimizer, updater.names(), updater.sharding_of, updater.zero_1, parts.groups.data)
