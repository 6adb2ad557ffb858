"""A checkpoint's manifest, and the check of its files against it. Nothing here imports torch."""

import json
import os
import zipfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import xxhash
from safetensors import SafetensorError, safe_open

from anychip.errors import CheckpointError, describe

MANIFEST = "anychip.json"
TRAINER_STATE = "trainer_state.json"
BESIDE_ADAPTER = "beside_adapter.pt"
FORMAT_VERSION = 1

Manifest = dict[str, Any]
#: A file's size and checksum.
FileEntry = dict[str, int | str]


class DamagedError(CheckpointError):
    """A checkpoint is incomplete or has changed, so an earlier one may serve instead."""


def damaged(file: Path, how: str) -> DamagedError:
    return DamagedError(f"The checkpoint file {file} is damaged: {how}.")


def describe_file(path: Path) -> FileEntry:
    digest = xxhash.xxh3_128()
    with path.open("rb", buffering=0) as file:
        while block := file.read(2**20):
            digest.update(block)
        return {"size": file.tell(), "xxh3_128": digest.hexdigest()}


def _checksum(contents: Mapping[str, object]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(contents, sort_keys=True).encode())


def write_manifest(folder: Path, record: Mapping[str, object], files: Mapping[str, FileEntry]) -> None:
    # Through JSON first, since that changes what it holds: a key that is a number becomes text.
    contents = json.loads(json.dumps({"format_version": FORMAT_VERSION, **record, "files": files}))
    with (folder / MANIFEST).open("w", encoding="utf-8") as file:
        json.dump({**contents, "xxh3_128": _checksum(contents)}, file, indent=2)
        file.flush()
        os.fsync(file.fileno())


def read_manifest(folder: Path) -> Manifest | None:
    """Read and check a manifest. The stock Trainer's checkpoints have none."""
    if not (folder / MANIFEST).exists():
        return None
    try:
        manifest: Manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
        newer = manifest["format_version"] > FORMAT_VERSION
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise damaged(folder / MANIFEST, describe(error)) from error
    if newer:
        raise CheckpointError(
            f"The checkpoint {folder} has format version {manifest['format_version']}, and this anychip reads up "
            f"to {FORMAT_VERSION}. Upgrade anychip."
        )
    if manifest.pop("xxh3_128", None) != _checksum(manifest):
        raise damaged(folder / MANIFEST, "its checksum has changed")
    return manifest


def verify(folder: Path, *, share: slice = slice(None), only_weights: bool = False) -> Manifest | None:
    """Check that a checkpoint is complete, and that this `share` of its files is unchanged. Returns its manifest."""
    if not folder.is_dir():
        raise damaged(folder, "there is no such folder")
    if (manifest := read_manifest(folder)) is None:
        if not only_weights:
            _verify_without_manifest(folder)
        return None
    needed = _holds_weights if only_weights else _is_read
    files = {folder / name: entry for name, entry in manifest["files"].items() if needed(name)}
    for path, entry in files.items():
        if not path.is_file():
            raise damaged(path, "it is missing")
        if (size := path.stat().st_size) != entry["size"]:
            raise damaged(path, f"it has {size} bytes of {entry['size']}")
    own = sorted(files, key=lambda path: -files[path]["size"])[share]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(_verify_checksum, own, map(files.__getitem__, own)))
    return manifest


def _holds_weights(name: str) -> bool:
    """Whether loading the best model needs the file. A callback may delete the rest to save space."""
    return name.endswith((".safetensors", ".bin", BESIDE_ADAPTER)) and name != "training_args.bin"


def _is_read(name: str) -> bool:
    return not name.endswith(".md")


def _verify_checksum(path: Path, entry: FileEntry) -> None:
    try:
        if describe_file(path) != entry:
            raise damaged(path, "its checksum has changed")
    except OSError as error:
        raise damaged(path, describe(error)) from error


def _verify_without_manifest(folder: Path) -> None:
    """Find a file that is missing or cut short. Changed bytes go unnoticed."""
    names = {path.name for path in folder.iterdir()}
    if any(name.startswith("optimizer-") for name in names):
        raise damaged(folder / MANIFEST, "it is missing")
    # With save_only_model there is none of these.
    state = {"optimizer.pt", "scheduler.pt"} if any(name.endswith((".pt", ".pth")) for name in names) else set()
    expected = {TRAINER_STATE, *state} if folder.name.startswith("checkpoint-") else state
    if not any(name.endswith((".safetensors", "model.bin", ".index.json")) for name in names):
        expected.add("model.safetensors")
    for name in sorted(expected | names):
        if name not in names:
            raise damaged(folder / name, "it is missing")
        if not _opens(folder / name):
            raise damaged(folder / name, "it is cut short")


def _opens(file: Path) -> bool:
    try:
        if file.suffix == ".safetensors":
            safe_open(file, framework="numpy")
        elif file.suffix == ".json":
            json.loads(file.read_bytes())
    except (OSError, ValueError, SafetensorError):
        return False
    return file.suffix not in (".pt", ".pth") or zipfile.is_zipfile(file)
