"""Moves checkpoint folders into place and out of it, so that a crash at any moment leaves each complete or absent.

Temporary names begin with an underscore, which the Trainer's uploads to the Hub leave out.
"""

import json
import os
import re
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from anychip.checkpoints.manifest import MANIFEST, TRAINER_STATE


def _beside(folder: Path, state: str) -> Path:
    return folder.with_name(f"_{folder.name}.{state}")


def staging_path(folder: Path) -> Path:
    return _beside(folder, "partial")


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    if path.is_file():
        with path.open("rb+") as file:
            os.fsync(file.fileno())
        return
    with suppress(OSError):  # Not every system can do this for a folder.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            _empty_drive_cache(descriptor)
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _empty_drive_cache(descriptor: int) -> None:
    """On macOS, fsync leaves data in the drive's cache. This stores all that was synced before, in any file."""
    if sys.platform == "darwin":
        import fcntl

        with suppress(OSError):  # A network share may lack it.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def publish(folder: Path) -> None:
    """Make the staged folder the checkpoint. One that it replaces is kept until then."""
    previous = _beside(folder, "previous")
    flush(staging_path(folder))
    if folder.exists():
        discard(previous)
        folder.rename(previous)
    staging_path(folder).rename(folder)
    flush(folder.parent)
    discard(previous)


def keep_foreign_files(folder: Path) -> None:
    """Copy into the staged folder the files that others have put where it is to go. They get no checksums."""
    if (folder / TRAINER_STATE).exists() and not (folder / MANIFEST).exists():
        return  # These are a checkpoint of the stock Trainer, which must not be mixed with the new one.
    for name in foreign_files(folder) if folder.is_dir() else ():
        if not (copy := staging_path(folder) / name).exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(folder / name, copy)


def recover(folder: Path) -> None:
    """Undo a replacement that a crash cut short."""
    if _beside(folder, "previous").is_dir() and not folder.exists():
        _beside(folder, "previous").rename(folder)


def discard(folder: Path) -> None:
    """Delete a folder. It is renamed first, so that a half-deleted one is never taken for a checkpoint."""
    outgoing = _beside(folder, "deleted")
    shutil.rmtree(outgoing, ignore_errors=True)
    if folder.exists():
        folder.rename(outgoing)
        shutil.rmtree(outgoing, ignore_errors=True)


def tidy(run_folder: Path) -> None:
    """Clear up after a dead run. Only whoever holds the folder's lock may."""
    for path in sorted(run_folder.glob("_*checkpoint-*")):
        if found := re.fullmatch(r"_+(checkpoint-\d+)(\.partial|\.previous|\.deleted)+", path.name):
            recover(run_folder / found[1])
            if path.name.endswith(".previous"):
                discard(path)
            shutil.rmtree(path, ignore_errors=True)


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("checkpoint-"))


def numbered(run_folder: Path) -> list[Path]:
    """The `checkpoint-N` folders, by number."""
    found = [path for path in run_folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(filter(Path.is_dir, found), key=step_of)


def foreign_files(folder: Path) -> list[str]:
    """List the files at this path that no checkpoint of ours put there."""
    if not folder.is_dir():
        return [folder.name] if folder.exists() else []
    try:
        ours = {MANIFEST, *json.loads((folder / MANIFEST).read_text(encoding="utf-8"))["files"]}
    except (OSError, ValueError, KeyError):
        ours = set()
    return sorted({path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()} - ours)
