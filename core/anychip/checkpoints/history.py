"""The checkpoints in a run's folder: whose each is, which is the newest, and where the next may go."""

import itertools
import re
import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from anychip.checkpoints import folders
from anychip.checkpoints.manifest import read_manifest
from anychip.errors import CheckpointError

# The underscore keeps it out of the Trainer's uploads to the Hub.
_RERUN = "_rerun-"


@dataclass(frozen=True)
class SavedCheckpoint:
    folder: Path
    #: `None` without a manifest that can be read.
    run: str | None
    time: float


def homes(run_folder: Path) -> list[Path]:
    """The folder itself, and those made in it for runs whose checkpoints would have replaced another's."""
    return [run_folder, *sorted(filter(_is_rerun, run_folder.glob(f"{_RERUN}*")))]


def run_folder_of(checkpoint: Path) -> Path:
    return checkpoint.parent.parent if _is_rerun(checkpoint.parent) else checkpoint.parent


def _is_rerun(folder: Path) -> bool:
    return bool(re.fullmatch(rf"{_RERUN}\d+", folder.name))


def history(run_folder: Path) -> list[SavedCheckpoint]:
    """List the checkpoints in the order of writing, as far as that is known. Only their manifests are read."""
    found: list[SavedCheckpoint] = []
    for home in homes(run_folder):
        latest = 0.0
        for folder in folders.numbered(home):
            try:
                manifest = read_manifest(folder) or {}
            except CheckpointError:
                manifest = {}
            # Copying changes a folder's time, so without a manifest the number decides first.
            written = manifest.get("saved_at") or max(latest, folder.stat().st_mtime)
            latest = max(latest, written)
            found.append(SavedCheckpoint(folder, manifest.get("run"), written))
    return sorted(found, key=lambda saved: saved.time)


def next_time(run_folder: Path) -> float:
    """The time to record in the next manifest: now, unless the last host's clock was ahead of this one's."""
    return max([time.time(), *(saved.time + 0.001 for saved in history(run_folder)[-1:])])


def free_home(run_folder: Path, wanted: Path, steps: range, run: str, replaceable: Collection[Path]) -> Path:
    """Choose a folder for checkpoints: `wanted`, unless one at one of these steps would replace another run's."""
    others = [saved.folder for saved in history(run_folder) if saved.run != run and saved.folder not in replaceable]
    if not any(folder.parent == wanted and folders.step_of(folder) in steps for folder in others):
        return wanted
    reruns = (run_folder / f"{_RERUN}{number}" for number in itertools.count(2))
    return next(path for path in reruns if not folders.numbered(path))


def rotate(run_folder: Path, run: str | None, limit: int, protected: Collection[Path]) -> None:
    """Delete a run's oldest checkpoints, or with `None` anyone's, until `limit` are left."""
    own = [saved.folder for saved in history(run_folder) if run in (None, saved.run)]
    kept = {path.resolve() for path in protected}
    for folder in [folder for folder in own if folder.resolve() not in kept][: max(0, len(own) - limit)]:
        folders.discard(folder)
