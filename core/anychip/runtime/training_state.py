"""Saves and restores everything beside the weights that a run needs in order to go on."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from anychip.checkpoints import files
from anychip.checkpoints.manifest import BESIDE_ADAPTER
from anychip.checkpoints.optimizer_state import ShardedOptimizer, regrouped
from anychip.errors import CheckpointError
from anychip.randomness import rng_state
from anychip.runtime.parts import Parts
from anychip.runtime.placed_model import PlacedModel
from anychip.runtime.storage import Storage
from anychip.runtime.updater import Updater


@torch.no_grad()
def require_finite_weights(parts: Parts, placed: PlacedModel) -> None:
    placed.sharding.release(placed.model)
    trained = {name: placed.sharding.local(p) for name, p in placed.model.named_parameters() if p.requires_grad}
    held = {name: torch.view_as_real(w) if w.is_complex() else w for name, w in trained.items() if w.numel()}
    extremes = [torch.stack(weight.aminmax()) for weight in held.values()]
    parts.backend.end_step()
    spoilt = [name for name, pair in zip(held, extremes, strict=True) if not pair.cpu().isfinite().all()]
    if names := [name for theirs in parts.groups.world.all_gather_object(spoilt) for name in theirs]:
        raise CheckpointError(
            f"The weight {names[0]!r} is not finite, so no checkpoint is written. Resume from the last one in fp32, "
            "or start a new run from its weights with a lower learning rate."
        )


def trained_beside_adapters(storage: Storage, placed: PlacedModel) -> dict[str, Any]:
    """The file of any trained weights that PEFT leaves out, such as unfrozen norms. All processes call this."""
    if not getattr(placed.model, "peft_config", None):
        return {}
    adapters = files.adapters_saved_whole(placed.model)
    trained = [name for name, weight in placed.model.named_parameters() if weight.requires_grad]
    if not (names := [name for name in trained if adapters.isdisjoint(name.split("."))]):
        return {}
    whole = placed.whole_state_dict(keep=storage.commits)
    return {BESIDE_ADAPTER: {name: whole[name] for name in names if name in whole}} if storage.commits else {}


def own_training_state(
    parts: Parts, storage: Storage, updater: Updater | None, scheduler: Any, more_rng: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """The contents of each file that this process writes, by name. All processes call this."""
    world = parts.groups.world
    generators = world.all_gather_object({**rng_state(parts.backend), **(more_rng or {})})
    contents = {files.rng_file(Path(), rank, world.size).name: state for rank, state in enumerate(generators)}
    if scheduler is not None:
        contents[files.SCHEDULER] = scheduler.state_dict()
    if parts.loss_scale is not None:
        contents[files.LOSS_SCALE] = parts.loss_scale.state_dict()
    contents = contents if storage.commits else {}
    if updater is None:
        return contents
    if storage.shared and (parts.new_zero_1 or parts.new_model_parallel):
        return {**contents, files.optimizer_part(world.rank): _sharded(parts, updater).own_state_dict()}
    whole = _sharded(parts, updater).whole_state_dict(keep=storage.commits)
    return {**contents, files.OPTIMIZER: whole} if storage.commits else {}


def load_training_state(parts: Parts, folder: Path, updater: Updater | None, scheduler: Any) -> dict[str, Any] | None:
    """Restore the optimizer, the scheduler and the loss scale. Returns the generators' state, not yet set."""
    scheduler_state = files.load(folder / files.SCHEDULER) if scheduler is not None else None
    if updater is not None:
        saved = files.load_optimizer(folder)
        origins = _sharded(parts, updater).load_whole_state_dict(saved)
        scheduler_state = scheduler_state and regrouped(scheduler_state, origins, len(saved["param_groups"]))
    if scheduler is not None:
        scheduler.load_state_dict(scheduler_state)
    if parts.loss_scale is not None and (folder / files.LOSS_SCALE).exists():
        parts.loss_scale.load_state_dict(files.load(folder / files.LOSS_SCALE))
    return files.load_rng(folder, parts.groups.world.rank, parts.groups.world.size)


def _sharded(parts: Parts, updater: Updater) -> ShardedOptimizer:
    return ShardedOptimizer(updater.optimizer, updater.names(), updater.sharding_of, updater.zero_1, parts.groups)
