"""Everything beside the weights that a run needs in order to go on, as the files of a checkpoint."""

from dataclasses import dataclass
from pathlib import Path

from torch.optim.lr_scheduler import LRScheduler

from anychip.batching.cursor import DataCursor
from anychip.checkpoints import files
from anychip.checkpoints.files import Contents
from anychip.checkpoints.optimizer_state import OptimizerState
from anychip.layout.placed_model import PlacedModel
from anychip.layout.placed_optimizer import PlacedOptimizer
from anychip.randomness import RngState, rng_state


@dataclass(frozen=True)
class TrainingState:
    model: PlacedModel
    optimizer: PlacedOptimizer | None = None
    scheduler: LRScheduler | None = None
    cursor: DataCursor | None = None

    def snapshot(self, *, commits: bool, shared_folder: bool) -> dict[str, Contents]:
        """The contents of each file that this rank writes, by name. All ranks call this."""
        mesh, loss_scale = self.model.mesh, self.model.precision.loss_scale
        own_generators = {**rng_state(self.model.backend), **(self.cursor.state() if self.cursor else {})}
        generators = mesh.world.all_gather_object(own_generators)
        contents = {_rng_file(rank, mesh.world.size): state for rank, state in enumerate(generators)}
        if self.scheduler is not None:
            contents[files.SCHEDULER] = self.scheduler.state_dict()
        if loss_scale is not None:
            contents[files.LOSS_SCALE] = loss_scale.state_dict()
        if self.optimizer and shared_folder and (mesh.new_zero_1 or mesh.shards_models):
            own = {f"optimizer-{mesh.world.rank}.pt": OptimizerState(self.optimizer).gather_own()}
            return contents | own if commits else own
        if self.optimizer:
            contents[files.OPTIMIZER] = OptimizerState(self.optimizer).gather_all(keep=commits)
        return contents if commits else {}

    def restore(self, folder: Path) -> RngState | None:
        """Load the optimizer, the scheduler and the loss scale. Returns the generators' state, not yet set."""
        world, loss_scale = self.model.mesh.world, self.model.precision.loss_scale
        schedule = files.load(folder / files.SCHEDULER) if self.scheduler is not None else {}
        if self.optimizer is not None:
            saved = _load_optimizer(folder)
            origins = OptimizerState(self.optimizer).load(saved)
            schedule = _for_regrouped_parameters(schedule, origins, len(saved["param_groups"]))
        if self.scheduler is not None:
            self.scheduler.load_state_dict(schedule)
        if loss_scale is not None and (folder / files.LOSS_SCALE).exists():
            loss_scale.load_state_dict(files.load(folder / files.LOSS_SCALE))
        # A rank that the saved run did not have takes rank 0's generators.
        paths = (folder / name for name in (_rng_file(world.rank, world.size), _rng_file(0, 1), _rng_file(0, 2)))
        return next((files.load(path) for path in paths if path.exists()), None)


def _rng_file(rank: int, ranks: int) -> str:
    return "rng_state.pth" if ranks == 1 else f"rng_state_{rank}.pth"


def _load_optimizer(folder: Path) -> Contents:
    """Map the full state from its files, so that a rank reads only what it copies."""
    paths = sorted(folder.glob("optimizer-*.pt")) or [folder / files.OPTIMIZER]
    parts = [files.load(path, mmap=True) for path in paths]
    return {**parts[0], "state": {index: state for part in parts for index, state in part["state"].items()}}


def _for_regrouped_parameters(schedule: Contents, origins: list[int], saved_groups: int) -> Contents:
    """Adapt a scheduler's lists, which have an entry for each parameter group, to groups that a layout has split."""
    return {
        key: [value[origin] for origin in origins] if isinstance(value, list) and len(value) == saved_groups else value
        for key, value in schedule.items()
    }
