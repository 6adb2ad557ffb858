"""Reads and writes the tensor files in a checkpoint, under the stock Trainer's names."""

import os
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors.torch
import torch
import xxhash
from safetensors import SafetensorError

from anychip.checkpoints.manifest import FileEntry, damaged
from anychip.errors import describe

OPTIMIZER = "optimizer.pt"
SCHEDULER = "scheduler.pt"
LOSS_SCALE = "scaler.pt"

#: What a file holds: the state dict of a model, an optimizer, a scheduler or the random generators.
Contents = dict[str, Any]

# What numpy's generator state is made of, and a learning rate that numpy computed.
_NUMPY: list[Any] = [np.empty(0).__reduce__()[0], np.float64().__reduce__()[0], np.ndarray, np.dtype]
_NUMPY += [type(np.dtype(name)) for name in ("bool", "uint32", "int32", "int64", "float32", "float64")]


class _ChecksummingFile:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.flush = file.flush
        self.digest = xxhash.xxh3_128()

    def write(self, data: bytes) -> int:
        self.digest.update(data)
        return self._file.write(data)


def save_all(contents: Mapping[str, Contents], folder: Path) -> dict[str, FileEntry]:
    """Write each state to the file of its name, and wait until they are on the disk."""
    entries: dict[str, FileEntry] = {}
    # The zip format's own checksums are slow to make, and torch never reads them.
    computes_crc = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(False)
    try:
        for name, content in contents.items():
            with (folder / name).open("wb") as file:
                torch.save(content, summing := _ChecksummingFile(file))  # type: ignore[arg-type]
                file.flush()
                os.fsync(file.fileno())
                entries[name] = {"size": file.tell(), "xxh3_128": summing.digest.hexdigest()}
    finally:
        torch.serialization.set_crc32_options(computes_crc)
    return entries


def load(file: Path, *, mmap: bool = False) -> Contents:
    if not file.is_file():
        raise damaged(file, "it is missing")
    try:
        if file.suffix == ".safetensors":
            return safetensors.torch.load_file(file)
        with torch.serialization.safe_globals(_NUMPY):
            contents: Contents = torch.load(file, map_location="cpu", weights_only=True, mmap=mmap)
    except (RuntimeError, EOFError, OSError, pickle.UnpicklingError, SafetensorError) as error:
        raise damaged(file, describe(error).splitlines()[0]) from error
    return contents
