"""Checkpoints for a hand-written loop: in one folder that each save replaces, or numbered in a run's folder."""

import atexit
import json
import uuid
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from anychip.checkpoints import files, folders, history
from anychip.checkpoints.manifest import MANIFEST, TRAINER_STATE
from anychip.errors import CheckpointError
from anychip.randomness import set_rng_state
from anychip.runtime.parts import Parts
from anychip.runtime.placed_model import PlacedModel
from anychip.runtime.storage import Opened, Storage, open_checkpoint, open_newest
from anychip.runtime.training_state import (
    load_training_state,
    own_training_state,
    require_finite_weights,
    trained_beside_adapters,
)
from anychip.runtime.updater import Updater

# A loop has no end that we would see, so its folders stay locked until the process ends.
_locked: set[Path] = set()
_locks = ExitStack()
atexit.register(_locks.close)


class LoopCheckpoints:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._run = uuid.uuid4().hex
        self._passed_over: tuple[Path, ...] = ()

    def save(
        self,
        path: Path,
        placed: PlacedModel,
        updater: Updater | None,
        scheduler: Any,
        *,
        extra: Mapping[str, Any],
        step: int | None,
        keep: int | None,
    ) -> None:
        parts = self._parts
        _check(extra, step, keep)
        if not parts.backend.capabilities.real_results:
            return
        storage = Storage(parts, path.parent) if step is None else self._take(path)
        folder = path if step is None else path / f"checkpoint-{step}"
        if problems := list(filter(None, parts.groups.world.all_gather_object(self._obstacle(folder, step)))):
            raise CheckpointError(problems[0])
        require_finite_weights(parts, placed)
        weights = placed.whole_state_dict(keep=storage.commits)
        storage.commit(
            folder,
            {"run": self._run, "extra": dict(extra)},
            {**own_training_state(parts, storage, updater, scheduler), **trained_beside_adapters(storage, placed)},
            lambda staging: files.save_weights(placed.model, weights, staging) if storage.commits else None,
        )
        if keep is not None:
            storage.rotate(self._run, keep, {folder})

    def _take(self, run_folder: Path) -> Storage:
        storage = Storage(self._parts, run_folder)
        if run_folder not in _locked:
            storage.lock(_locks)
            _locked.add(run_folder)
        return storage

    def _obstacle(self, folder: Path, step: int | None) -> str | None:
        if folder in self._passed_over:
            return None
        if strangers := folders.foreign_files(folder):
            return f"Saving would replace {folder}, which holds {strangers[0]!r} of your own. Choose another folder."
        others = [saved.folder for saved in history.history(folder.parent) if saved.run != self._run]
        if step is not None and folder in others:
            return f"{folder} belongs to another run. Go on from it with runtime.load(), or choose another folder."
        return None

    def load(
        self, path: Path, placed: PlacedModel, updater: Updater | None, scheduler: Any, *, missing_ok: bool
    ) -> dict[str, Any]:
        parts = self._parts
        if (opened := self._open(path, missing_ok)) is None:
            return {}
        manifest = opened.manifest or {}
        self._run, self._passed_over = manifest.get("run", self._run), opened.passed_over
        with placed.accepting_whole_weights():
            files.load_weights(placed.model, opened.folder)
        if generators := load_training_state(parts, opened.folder, updater, scheduler):
            set_rng_state(generators, parts.backend)
        return dict(manifest.get("extra", {}))

    def _open(self, path: Path, missing_ok: bool) -> Opened | None:
        parts, world = self._parts, self._parts.groups.world
        for rank in range(world.size):  # In turn, since they may or may not see the same folder.
            if rank == world.rank:
                folders.recover(path)
            world.barrier()
        if not world.broadcast_object(any((path / name).exists() for name in (MANIFEST, TRAINER_STATE))):
            if opened := open_newest(parts, path):
                return opened
            if missing_ok and not world.broadcast_object(any(path.glob("*.safetensors"))):
                return None
        return open_checkpoint(parts, path)


def _check(extra: Mapping[str, Any], step: int | None, keep: int | None) -> None:
    try:
        json.dumps(dict(extra))
    except TypeError as error:
        raise CheckpointError(f"`extra` must be JSON data ({error}). Convert it first.") from error
    if step is not None and not (isinstance(step, int) and step >= 0):
        raise CheckpointError(f"step is {step!r}. Give a whole number, 0 or more.")
    if keep is not None and (step is None or not (isinstance(keep, int) and keep >= 1)):
        raise CheckpointError(f"keep is {keep!r}. Give a whole number, 1 or more, together with step.")
