"""Where a hand-written loop's checkpoints go: in one folder that each save replaces, or numbered in a run's folder."""

import atexit
import json
import os
import sys
import uuid
from collections.abc import Mapping
from concurrent.futures import Future, wait
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from anychip.checkpoints import folders, history
from anychip.checkpoints.manifest import MANIFEST, TRAINER_STATE
from anychip.checkpoints.parts import WriteQueue
from anychip.checkpoints.reader import VerifiedCheckpoint, open_checkpoint, open_newest
from anychip.checkpoints.snapshot import SnapshotMemory
from anychip.checkpoints.training_state import TrainingState
from anychip.checkpoints.weight_parts import make_way_for_parts, queue_weight_parts, weight_parts
from anychip.checkpoints.weights import save_weights, unsaved_base_weights
from anychip.checkpoints.writer import CheckpointWriter
from anychip.errors import CheckpointError, describe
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
        #: The save that is going on in the background, and what is left to do when it is over.
        self._outcome: Future[None] | None = None
        self._unfinished = ExitStack()
        self._snapshots = SnapshotMemory()

    def save(
        self,
        path: Path,
        state: TrainingState,
        record: Mapping[str, object],
        step: int | None,
        keep: int | None,
        *,
        in_background: bool,
    ) -> None:
        _check_arguments(record, step, keep)
        self.wait()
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

        def write_model(staging: Path, queue: WriteQueue) -> None:
            parts = weight_parts(placed, in_background=in_background)
            weights = {} if parts else placed.full_state_dict(writer.commits, unsaved_base_weights(placed))
            with failing_together(self._mesh.world):
                if writer.commits:
                    save_weights(placed.model, weights, staging)
                    if parts:
                        make_way_for_parts(staging)
            if parts:
                queue_weight_parts(placed, parts, staging, queue, writer.writers)

        def rotate() -> None:
            if keep is not None:
                history.rotate(folder.parent, self._run, keep, {folder})

        record, snapshots = {"run": self._run, **record}, self._snapshots if in_background else None
        outcome = writer.write(folder, state, record, write_model, snapshots=snapshots, after_commit=rotate)
        if outcome is not None:
            self._outcome = outcome
            at_exit = atexit.register(partial(_fail_at_exit, folder, outcome))
            self._unfinished.callback(writer.has_completed, folder, outcome, waiting=True)
            self._unfinished.callback(atexit.unregister, at_exit)

    def wait(self) -> None:
        """Wait for a save in the background, and raise its error. All ranks call this."""
        self._unfinished.close()

    def wait_for_own_thread(self) -> None:
        """Wait without communicating, and leave any error for `wait` or for the exit."""
        wait([self._outcome] if self._outcome else [])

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
        self.wait()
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


def _fail_at_exit(folder: Path, outcome: Future[None]) -> None:
    """Nobody has waited for the last save, and a script must not seem to have succeeded without it."""
    if error := outcome.exception():
        sys.stdout.flush()
        print(f"anychip: cannot write {folder} ({describe(error)}).", file=sys.stderr, flush=True)
        os._exit(1)


def _check_arguments(record: Mapping[str, object], step: int | None, keep: int | None) -> None:
    try:
        json.dumps(record)
    except TypeError as error:
        raise CheckpointError(f"`extra` must be JSON data ({error}). Convert it first.") from error
    if step is not None and not (isinstance(step, int) and step >= 0):
        raise CheckpointError(f"step is {step!r}. Give a whole number, 0 or more.")
    if keep is not None and (step is None or not (isinstance(keep, int) and keep >= 1)):
        raise CheckpointError(f"keep is {keep!r}. Give a whole number, 1 or more, together with step.")
