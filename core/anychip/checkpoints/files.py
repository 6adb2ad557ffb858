"""Reading and writing the files in a checkpoint, under the stock Trainer's names."""

import json
import os
import pickle
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors.torch
import torch
import xxhash
from safetensors import SafetensorError

from anychip.attributes import replaced
from anychip.checkpoints.manifest import BESIDE_ADAPTER, Entry, damaged
from anychip.errors import CheckpointError, describe

WEIGHTS = "model.safetensors"
OPTIMIZER = "optimizer.pt"
SCHEDULER = "scheduler.pt"
LOSS_SCALE = "scaler.pt"

# What numpy's generator state is made of, and a learning rate that numpy computed.
_NUMPY: list[Any] = [np.empty(0).__reduce__()[0], np.float64().__reduce__()[0], np.ndarray, np.dtype]
_NUMPY += [type(np.dtype(name)) for name in ("bool", "uint32", "int32", "int64", "float32", "float64")]


class _Summing:
    """A file that keeps the checksum of what is written to it."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.flush = file.flush
        self.digest = xxhash.xxh3_128()

    def write(self, data: bytes) -> int:
        self.digest.update(data)
        return self._file.write(data)


def save_all(contents: Mapping[str, Any], folder: Path) -> dict[str, Entry]:
    """Write each object to the file of its name, and wait until they are on the disk."""
    entries = {}
    # The zip format's own checksums are slow to make, and torch never reads them.
    computes_crc = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(False)
    try:
        for name, content in contents.items():
            with (folder / name).open("wb") as file:
                torch.save(content, summing := _Summing(file))  # type: ignore[arg-type]
                file.flush()
                os.fsync(file.fileno())
                entries[name] = {"size": file.tell(), "xxh3_128": summing.digest.hexdigest()}
    finally:
        torch.serialization.set_crc32_options(computes_crc)
    return entries


def optimizer_part(rank: int) -> str:
    return f"optimizer-{rank}.pt"


def load_optimizer(folder: Path) -> dict[str, Any]:
    """The whole state, mapped from its files, so that a process reads only what it copies."""
    paths = sorted(folder.glob("optimizer-*.pt")) or [folder / OPTIMIZER]
    parts = [load(path, mmap=True) for path in paths]
    return {**parts[0], "state": {index: state for part in parts for index, state in part["state"].items()}}


def load(file: Path, *, mmap: bool = False) -> Any:
    if not file.is_file():
        raise damaged(file, "it is missing")
    try:
        if file.suffix == ".safetensors":
            return safetensors.torch.load_file(file)
        with torch.serialization.safe_globals(_NUMPY):
            return torch.load(file, map_location="cpu", weights_only=True, mmap=mmap)
    except (RuntimeError, EOFError, OSError, pickle.UnpicklingError, SafetensorError) as error:
        raise damaged(file, describe(error).splitlines()[0]) from error


def rng_file(folder: Path, rank: int, processes: int) -> Path:
    return folder / ("rng_state.pth" if processes == 1 else f"rng_state_{rank}.pth")


def load_rng(folder: Path, rank: int, processes: int) -> dict[str, Any] | None:
    """This process's generators or, from a run with fewer processes, the first one's."""
    files = (rng_file(folder, rank, processes), rng_file(folder, 0, 1), rng_file(folder, 0, 2))
    return next((load(file) for file in files if file.exists()), None)


@contextmanager
def saving_on_this_rank(model: torch.nn.Module) -> Iterator[None]:
    """transformers 5 silently writes nothing outside rank 0, though each host may need its own copy."""
    with ExitStack() as stack:
        for module in model.modules():
            if hasattr(type(module), "should_save_on_this_rank"):
                stack.enter_context(replaced(module, should_save_on_this_rank=lambda is_main_process: True))
        yield


def save_weights(model: Any, state: dict[str, Any], folder: Path) -> None:
    if hasattr(model, "save_pretrained"):
        with saving_on_this_rank(model):
            model.save_pretrained(folder, state_dict=state)
    else:
        safetensors.torch.save_file(untied(state), folder / WEIGHTS, metadata={"format": "pt"})


def untied(state: dict[str, Any]) -> dict[str, Any]:
    """safetensors refuses tensors that share memory."""
    return {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in state.items()}


def load_weights(model: Any, folder: Path) -> None:
    """Load a saved model's weights into `model`, leaving none out."""
    if any((_home_of(name, folder) / "adapter_config.json").exists() for name in getattr(model, "peft_config", ())):
        _load_adapters(model, folder)
        return
    state = _read_weights(folder)
    if _missing(model, state) and hasattr(model, "from_pretrained") and (folder / "config.json").exists():
        # transformers 5 saves some weights under older names, and only from_pretrained knows the way back.
        state = _through_from_pretrained(model, folder) or state
    if missing := _missing(model, state):
        raise _other_model(folder, f"it has no {missing[0]!r}")
    try:
        model.load_state_dict(state, strict=False)
    except RuntimeError as error:
        raise _other_model(folder, str(error).splitlines()[1].strip()) from error


def _other_model(folder: Path, how: str) -> CheckpointError:
    return CheckpointError(f"The checkpoint {folder} is of another model: {how}. Build the model that it was for.")


def _home_of(adapter: str, folder: Path) -> Path:
    """PEFT puts every adapter but the default one in a folder of its own."""
    return folder / adapter if (folder / adapter).is_dir() else folder


def adapters_saved_whole(model: Any) -> set[str]:
    """Of a prompt's encoder PEFT saves only the output, from which training cannot go on."""
    return {name for name, config in getattr(model, "peft_config", {}).items() if not config.is_prompt_learning}


def _load_adapters(model: Any, folder: Path) -> None:
    from peft import set_peft_model_state_dict

    beside = load(folder / BESIDE_ADAPTER) if (folder / BESIDE_ADAPTER).exists() else {}
    for adapter in model.peft_config:
        if adapter in adapters_saved_whole(model) or not any(adapter in name.split(".") for name in beside):
            older = _home_of(adapter, folder) / "adapter_model.bin"
            state = load(older if older.exists() else older.with_suffix(".safetensors"))
            set_peft_model_state_dict(model, state, adapter)
    if beside:
        model.load_state_dict(beside, strict=False)


def _read_weights(folder: Path) -> dict[str, Any]:
    for name in (WEIGHTS, "pytorch_model.bin"):
        if (folder / name).exists():
            return dict(load(folder / name))
        if (index := folder / f"{name}.index.json").exists():
            shards = set(json.loads(index.read_text(encoding="utf-8"))["weight_map"].values())
            return {key: value for shard in sorted(shards) for key, value in load(folder / shard).items()}
    raise damaged(folder / WEIGHTS, "it is missing")


def _missing(model: torch.nn.Module, state: dict[str, Any]) -> list[str]:
    """Of tied weights, one name is enough."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    unsaved = getattr(model, "_keys_to_ignore_on_save", None) or ()
    found = {weight for name, weight in parameters.items() if name in state or name in unsaved}
    return [name for name, weight in parameters.items() if weight not in found]


def _through_from_pretrained(model: Any, folder: Path) -> dict[str, Any] | None:
    try:
        twin, report = type(model).from_pretrained(folder, dtype="auto", output_loading_info=True)
    except (RuntimeError, ValueError, TypeError):
        return None
    return {name: value for name, value in twin.state_dict().items() if name not in report["missing_keys"]}
