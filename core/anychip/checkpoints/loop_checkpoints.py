"""Where a hand-written loop's checkpoints go: in one folder that each save replaces, or numbered in a run's folder."""

import atexit
import json
import uuid
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from anychip.checkpoints import folders, history
from anychip.checkpoints.manifest import MANIFEST, TRAINER_STATE
from anychip.checkpoints.reader import VerifiedCheckpoint, open_checkpoint, open_newest
from anychip.checkpoints.training_state import TrainingState
from anychip.checkpoints.weights import save_weights, unsaved_base_weights
from anychip.checkpoints.writer import CheckpointWriter
from anychip.errors import CheckpointError
from anychip.layout.mesh import Mesh
from anychip.layout.together import failing_together

# A loop has no end that we would see, so its folders stay locked until the process ends.
_locked: set[Path] = set()
_locks = ExitStack()
atexit.register(_locks.close)


class LoopCheckpoints:
    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._run = uuid.uuid4().hex
        self._passed_over: tuple[Path, ...] = ()

    def save(
        self, path: Path, state: TrainingState, record: Mapping[str, object], step: int | None, keep: int | None
    ) -> None:
        _check_arguments(record, step, keep)
        placed = state.model
        if not placed.backend.capabilities.real_results:
            return
        folder = path if step is None else path / f"checkpoint-{step}"
        writer = CheckpointWriter(folder.parent, self._mesh)
        if step is not None and path not in _locked:
            writer.lock(_locks)
            _locked.add(path)
        with failing_together(self._mesh.world):
            self._refuse_to_replace(folder, numbered=step is not None)

        def write_model(staging: Path) -> None:
            weights = placed.full_state_dict(keep=writer.commits, without=unsaved_base_weights(placed.model))
            if writer.commits:
                save_weights(placed.model, weights, staging)

        writer.write(folder, state, {"run": self._run, **record}, write_model)
        if keep is not None:
            writer.rotate(self._run, keep, {folder})

    def _refuse_to_replace(self, folder: Path, numbered: bool) -> None:
        if folder in self._passed_over:
            return
        if strangers := folders.foreign_files(folder):
            raise CheckpointError(
                f"Saving would replace {folder}, which holds {strangers[0]!r} of your own. Choose another folder."
            )
        if numbered and any(
            saved.folder == folder and saved.run != self._run for saved in history.history(folder.parent)
        ):
            raise CheckpointError(
                f"{folder} belongs to another run. Go on from it with runtime.load(), or choose another folder."
            )

    def open(self, path: Path, missing_ok: bool) -> VerifiedCheckpoint | None:
        """Open the checkpoint at `path` or the newest in it, and continue its run."""
        world = self._mesh.world
        for rank in range(world.size):  # In turn, since they may or may not see the same folder.
            if rank == world.rank:
                folders.recover(path)
            world.barrier()
        opened = None
        if not world.broadcast_object(any((path / name).exists() for name in (MANIFEST, TRAINER_STATE))):
            opened = open_newest(path, self._mesh)
            if opened is None and missing_ok and not world.broadcast_object(any(path.glob("*.safetensors"))):
                return None
        opened = opened or open_checkpoint(path, self._mesh)
        self._run, self._passed_over = (opened.manifest or {}).get("run", self._run), opened.passed_over
        return opened


def _check_arguments(record: Mapping[str, object], step: int | None, keep: int | None) -> None:
    try:
        json.dumps(record)
    except TypeError as error:
        raise CheckpointError(f"`extra` must be JSON data ({error}). Convert it first.") from error
    if step is not None and not (isinstance(step, int) and step >= 0):
        raise CheckpointError(f"step is {step!r}. Give a whole number, 0 or more.")
    if keep is not None and (step is None or not (isinstance(keep, int) and keep >= 1)):
        raise CheckpointError(f"keep is {keep!r}. Give a whole number, 1 or more, together with step.")
