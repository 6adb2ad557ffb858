"""Committing, finding and rotating checkpoint folders."""

import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from anychip.errors import CheckpointError, describe

MANIFEST = "anychip.json"
FORMAT_VERSION = 1


def staging_path(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.partial")


def discard(folder: Path, replacement: Path | None = None) -> None:
    """Renames before deleting, so that a half-deleted folder is never taken for a checkpoint."""
    outgoing = folder.with_name(f".{folder.name}.replaced")
    if folder.exists():
        shutil.rmtree(outgoing, ignore_errors=True)
        folder.rename(outgoing)
    if replacement is not None:
        replacement.rename(folder)
    shutil.rmtree(outgoing, ignore_errors=True)


@contextmanager
def staged(folder: Path, contents: Mapping[str, Any]) -> Iterator[Path]:
    """Yields a hidden folder to fill, which then becomes `folder` with `contents` in its manifest."""
    staging = staging_path(folder)
    try:
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
        yield staging
        files = sorted(path for path in staging.rglob("*") if path.is_file())
        sizes = {path.relative_to(staging).as_posix(): {"size": path.stat().st_size} for path in files}
        manifest = {"format_version": FORMAT_VERSION, **contents, "files": sizes}
        (staging / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
        for path in (*files, staging / MANIFEST):
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        discard(folder, replacement=staging)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(
            f"Cannot write the checkpoint {folder} ({describe(error)}). Earlier checkpoints are untouched. "
            "Free some space or choose another folder, then resume."
        ) from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """The manifest of a checkpoint whose files are all there. The stock Trainer's checkpoints have none."""
    if not folder.is_dir():
        raise CheckpointError(f"There is no checkpoint at {folder}. Give the path of a checkpoint's folder.")
    if not (folder / MANIFEST).exists():
        return None
    try:
        manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
        newer = manifest["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(folder / MANIFEST, describe(error)) from error
    if newer:
        raise CheckpointError(
            f"The checkpoint {folder} has format version {manifest['format_version']}, and this anychip reads up "
            f"to {FORMAT_VERSION}. Upgrade with `pip install -U anychip`."
        )
    for name, entry in manifest["files"].items():
        if not (folder / name).is_file():
            raise damaged(folder / name, "it is missing")
        if (size := (folder / name).stat().st_size) != entry["size"]:
            raise damaged(folder / name, f"it has {size} bytes of {entry['size']}")
    return manifest


def damaged(file: Path, how: str) -> CheckpointError:
    return CheckpointError(f"The checkpoint file {file} is damaged: {how}. Resume from an earlier checkpoint.")


def numbered(run_folder: Path) -> list[Path]:
    """The `checkpoint-N` folders, oldest first."""
    found = [path for path in run_folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(filter(Path.is_dir, found), key=lambda path: int(path.name.removeprefix("checkpoint-")))


def rotate(run_folder: Path, run: str, limit: int, protected: set[Path]) -> None:
    """Delete this run's oldest checkpoints until `limit` are left. Those of other runs are not touched."""
    own = [folder for folder in numbered(run_folder) if run_of(folder) == run]
    kept = {path.resolve() for path in protected}
    for folder in [folder for folder in own if folder.resolve() not in kept][: max(0, len(own) - limit)]:
        discard(folder)


def run_of(folder: Path) -> str | None:
    try:
        return (read_manifest(folder) or {}).get("run")
    except CheckpointError:
        return None


def foreign_files(folder: Path) -> list[str]:
    """What is at this path that no checkpoint of ours put there."""
    if not folder.is_dir():
        return [folder.name] if folder.exists() else []
    try:
        ours = {MANIFEST, *json.loads((folder / MANIFEST).read_text(encoding="utf-8"))["files"]}
    except (OSError, ValueError, KeyError):
        ours = set()
    return sorted({path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()} - ours)
