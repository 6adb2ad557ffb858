"""Runs transformers' own `from_pretrained` on deferred tensors, so that it reads no weight."""

import json
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, wraps
from typing import Any

import numpy as np
import torch
import xxhash
from safetensors import safe_open
from torch import nn

from anychip.attributes import replaced
from anychip.errors import SettingError
from anychip.layout.deferred import DeferredTensor, deferred, materialise
from anychip.layout.ranks import find_processes

#: With any of these, transformers itself places or packs each weight as it is read.
_READ_AT_ONCE = ("device_map", "quantization_config", "load_in_4bit", "load_in_8bit", "tp_plan", "distributed_config")
_LENGTH_BYTES = 8
_SAMPLED_ELEMENTS = 64


def load_model(model_class: Any, name: str | os.PathLike[str], *args: Any, **keywords: Any) -> Any:
    """Return `model_class.from_pretrained(name, ...)`, of whose weights each rank will read only its own shards.

    With several ranks, a weight is read when a Trainer or a `Runtime` places the model, or else when it is first used.
    """
    if not callable(getattr(model_class, "from_pretrained", None)):
        raise SettingError(
            f"load_model was given {model_class!r} as the model's class. Give the class and then the name, as in "
            "load_model(AutoModelForCausalLM, 'distilbert/distilgpt2')."
        )
    return _load(model_class.from_pretrained, name, *args, **keywords)


@cache
def make_from_pretrained_read_shards() -> None:
    """From now on, every `from_pretrained` of transformers' models does as `load_model` does."""
    from transformers import PreTrainedModel

    stock = vars(PreTrainedModel)["from_pretrained"].__func__

    @wraps(stock)
    def from_pretrained(model_class: type, *args: Any, **keywords: Any) -> Any:
        return _load(partial(stock, model_class), *args, **keywords)

    PreTrainedModel.from_pretrained = classmethod(from_pretrained)  # type: ignore[assignment, method-assign]


def _load(from_pretrained: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    if find_processes().size == 1 or any(keywords.get(keyword) for keyword in _READ_AT_ONCE):
        return from_pretrained(*args, **keywords)
    return load_deferred(from_pretrained, *args, **keywords)


def load_deferred(from_pretrained: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    with _deferring():
        loaded = from_pretrained(*args, **keywords)
    model: nn.Module = loaded[0] if isinstance(loaded, tuple) else loaded
    for buffer in model.buffers():
        materialise(buffer)
    return loaded


@contextmanager
def _deferring() -> Iterator[None]:
    from transformers import modeling_utils

    internals: Any = modeling_utils
    get_quantizer, load_state_dict, is_quantised = internals.get_hf_quantizer, internals.load_state_dict, False

    def note_quantizer(*args: Any, **keywords: Any) -> Any:
        """A stored model may be quantised, and a quantizer hands tensors to code that would not read them."""
        nonlocal is_quantised
        found = get_quantizer(*args, **keywords)
        is_quantised = found[0] is not None
        return found

    def open_file(path: str, *args: Any, **keywords: Any) -> Any:
        return safe_open(path, *args, **keywords) if is_quantised else _DeferredFile(path)

    def load_file(*args: Any, **keywords: Any) -> Any:
        state = load_state_dict(*args, **keywords)
        return {
            key: _defer(each) if _is_on_the_host(each) and not is_quantised else each for key, each in state.items()
        }

    # Under `cpu_ram_efficient_loading` only one rank would load, and then send, what each can now read for itself.
    with replaced(
        modeling_utils,
        get_hf_quantizer=note_quantizer,
        safe_open=open_file,
        load_state_dict=load_file,
        is_fsdp_enabled=lambda: False,
    ):
        yield


def _is_on_the_host(value: object) -> bool:
    return type(value) is torch.Tensor and value.is_cpu and value.layout is torch.strided


def _defer(stored: torch.Tensor) -> DeferredTensor:
    """Both ends of the tensor tell one model's weights from another's, without a read of the rest."""
    flat = stored.reshape(-1)
    ends = torch.cat([flat[:_SAMPLED_ELEMENTS], flat[-_SAMPLED_ELEMENTS:]]).view(torch.uint8)
    return deferred(stored.__getitem__, stored, xxhash.xxh3_64_hexdigest(bytes(ends.tolist())))


class _DeferredFile:
    """Takes the place of `safe_open`, whose mapping is writable and so counts against a limit on private memory."""

    def __init__(self, path: str) -> None:
        with safe_open(path, framework="np") as checked:
            self._metadata, self._keys = checked.metadata(), checked.keys()
        mapped = np.memmap(path, np.uint8, "r")
        start = _LENGTH_BYTES + int.from_bytes(mapped[:_LENGTH_BYTES].tobytes(), "little")
        self._header, self._data = json.loads(mapped[_LENGTH_BYTES:start].tobytes()), mapped[start:]

    def __enter__(self) -> "_DeferredFile":
        return self

    def __exit__(self, *_: object) -> None:
        """The mapping lasts as long as any of its tensors."""

    def metadata(self) -> dict[str, str] | None:
        return self._metadata  # type: ignore[no-any-return]

    def keys(self) -> list[str]:
        return list(self._keys)

    def get_tensor(self, key: str) -> DeferredTensor:
        from transformers.modeling_utils import str_to_torch_dtype

        entry = self._header[key]
        dtype, content = str_to_torch_dtype[entry["dtype"]], self._data[slice(*entry["data_offsets"])]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            flat = torch.frombuffer(content, dtype=dtype) if len(content) else torch.empty(0, dtype=dtype, device="cpu")
        return _defer(flat.view(entry["shape"]))

    def get_slice(self, key: str) -> DeferredTensor:
        tensor, entry = self.get_tensor(key), self._header[key]
        vars(tensor).update(get_dtype=lambda: entry["dtype"], get_shape=lambda: entry["shape"])
        return tensor
