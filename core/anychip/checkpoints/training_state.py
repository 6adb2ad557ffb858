"""Everything beside the weights that a run needs in order to go on, as the files of a checkpoint."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.optim.lr_scheduler import LRScheduler

from anychip.batching.cursor import DataCursor
from anychip.batching.tensors import map_tensors, to_host
from anychip.checkpoints import files
from anychip.checkpoints.files import Contents
from anychip.checkpoints.optimizer_state import OptimizerState
from anychip.checkpoints.parts import part_bytes
from anychip.errors import CheckpointError, describe, warn
from anychip.layout.placed_model import PlacedModel
from anychip.layout.placed_optimizer import PlacedOptimizer
from anychip.randomness import RngState, rng_state

_PRECISION = "precision.pt"


@dataclass(frozen=True)
class TrainingState:
    model: PlacedModel
    optimizer: PlacedOptimizer | None = None
    scheduler: LRScheduler | None = None
    cursor: DataCursor | None = None

    def files(self, *, commits: bool, shared_folder: bool) -> Iterator[tuple[str, Contents]]:
        """The name and the contents of each file that this rank writes. All ranks run this to its end."""
        mesh, loss_scale = self.model.mesh, self.model.precision.loss_scale
        own_generators = {**rng_state(self.model.backend), **(self.cursor.state() if self.cursor else {})}
        generators = mesh.world.all_gather_object(own_generators)
        contents = {_rng_file(rank, mesh.world.size): state for rank, state in enumerate(generators)}
        if self.optimizer:
            self.optimizer.finish_loading()
        if self.scheduler is not None:
            contents[files.SCHEDULER] = self.scheduler.state_dict()
        if loss_scale is not None:
            contents[files.LOSS_SCALE] = loss_scale.state_dict()
        if precision_state := self.model.precision.implementation.state_dict():
            contents[_PRECISION] = {"name": self.model.precision.name, "state": to_host(precision_state)}
        if self.optimizer and not self.optimizer.has_usual_state:
            # It is never sharded, so one rank's is complete.
            contents[files.OPTIMIZER] = to_host(self.optimizer.optimizer.state_dict()) if commits else {}
        yield from contents.items() if commits else ()
        if self.optimizer and self.optimizer.has_usual_state:
            is_sharded = bool(mesh.new_zero_1 or mesh.shards_models)
            limit = part_bytes(self.model, is_sharded=is_sharded)
            yield from OptimizerState(self.optimizer).files(
                commits=commits, shares=is_sharded and shared_folder, limit=limit
            )

    def restore(self, folder: Path, *, awaits_callbacks: bool = False) -> RngState | None:
        """Load the optimizer, the scheduler and the loss scale. Returns the generators' state, not yet set.

        With `awaits_callbacks`, parameters that the saved run added to its optimizer are left for `finish_loading`,
        since the callback that added them may do so again.
        """
        world, precision = self.model.mesh.world, self.model.precision
        loss_scale = precision.loss_scale
        schedule = files.load(folder / files.SCHEDULER) if self.scheduler is not None else {}
        if self.optimizer is not None:
            schedule = self._restore_optimizer(self.optimizer, _load_optimizer(folder), schedule)
        if self.scheduler is not None:
            self.scheduler.load_state_dict(schedule)
        if self.optimizer is not None and not awaits_callbacks:
            self.optimizer.finish_loading()
        if loss_scale is not None and (folder / files.LOSS_SCALE).exists():
            loss_scale.load_state_dict(files.load(folder / files.LOSS_SCALE))
        if (folder / _PRECISION).exists() and (saved := files.load(folder / _PRECISION))["name"] == precision.name:
            precision.implementation.load_state_dict(saved["state"])
            precision.remember_state()
        # A rank that the saved run did not have takes rank 0's generators.
        paths = (folder / name for name in (_rng_file(world.rank, world.size), _rng_file(0, 1), _rng_file(0, 2)))
        return next((files.load(path) for path in paths if path.exists()), None)

    def _restore_optimizer(self, placed: PlacedOptimizer, saved: Contents, schedule: Contents) -> Contents:
        """Returns the schedule for this optimizer's groups, which a layout may have split, and which may be fewer."""
        if not placed.has_usual_state or "param_groups" not in saved:
            _load_as_it_is(placed.optimizer, saved)
            return schedule
        state, groups = OptimizerState(placed), len(saved["param_groups"])
        by_group = {key: each for key, each in schedule.items() if isinstance(each, list) and len(each) == groups}
        origins = state.load(saved)
        if late := state.not_yet_added(saved):

            def load_late_parameters() -> None:
                OptimizerState(placed).add_missing(saved)
                _extend_schedule(self.scheduler, by_group, OptimizerState(placed).load(saved, only=late))

            placed.still_to_load.append(load_late_parameters)
        return schedule | {key: [each[origin or 0] for origin in origins] for key, each in by_group.items()}


def _rng_file(rank: int, ranks: int) -> str:
    return "rng_state.pth" if ranks == 1 else f"rng_state_{rank}.pth"


def _load_optimizer(folder: Path) -> Contents:
    """Map the full state from its files, so that a rank reads only what it copies."""
    paths = sorted(folder.glob("optimizer-*.pt")) or [folder / files.OPTIMIZER]
    parts = [files.load(path, mmap=True) for path in paths]
    if len(parts) == 1:
        return parts[0]
    return {**parts[0], "state": {index: state for part in parts for index, state in part["state"].items()}}


def _load_as_it_is(optimizer: torch.optim.Optimizer, saved: Contents) -> None:
    try:
        optimizer.load_state_dict(map_tensors(torch.clone, saved))
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"{type(optimizer).__name__} cannot load the checkpoint's optimizer state ({describe(error)}). Use the "
            "same optimizer, or load only the weights with from_pretrained."
        ) from error


def _extend_schedule(scheduler: LRScheduler | None, by_group: Contents, origins: list[int | None]) -> None:
    """Give a scheduler's lists the saved entries of each group that has an origin."""
    late = {position: origin for position, origin in enumerate(origins) if origin is not None}
    for key, saved in by_group.items() if late else ():
        entries = getattr(scheduler, key)
        lacking = max(late) + 1 - len(entries)
        entries += entries[:1] * lacking
        if key != "lr_lambdas":
            for position, origin in late.items():
                entries[position] = saved[origin]
        elif lacking > 0:
            warn(
                "The checkpoint has parameter groups that were added during the run, and cannot hold the functions "
                "of their schedules. They follow the first group's. For others, add them again when resuming."
            )
