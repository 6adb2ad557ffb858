"""Initialises a model that was built on the meta device, one block at a time and alike on any layout."""

import copy
from collections.abc import Iterator, Sequence
from functools import partial

import torch
import xxhash
from torch import nn

from anychip.errors import SettingError, warn
from anychip.layout.deferred import Box, become, deferred, on_meta
from anychip.portable.blocks import names_by_block

_REMEDY = "Build the model on the host, or load one with anychip.load_model."


def defer_initialisation(model: nn.Module) -> None:
    """Make each weight on the meta device a deferred one, whose values depend only on its name and torch's seed."""
    if hasattr(model, "hf_device_map") or not any(weight.is_meta for weight in model.parameters()):
        return  # A device map leaves there what it has offloaded.
    if getattr(model, "peft_config", None):
        raise SettingError(f"The adapters' model has weights on the meta device, so they were never loaded. {_REMEDY}")
    if tie_weights := getattr(model, "tie_weights", None):  # accelerate's `init_empty_weights` unties them.
        tie_weights()
    weights = {name: weight for name, weight in model.named_parameters() if weight.is_meta}
    warn(
        f"{len(weights)} of the model's {len(list(model.parameters()))} weights are on the meta device, such as "
        f"{next(iter(weights))!r}. They start at random, by _init_weights or else reset_parameters, and whatever was "
        "loaded into them or set on them there is lost. For pretrained weights, use anychip.load_model."
    )
    initialiser, seed = _Initialiser(model), torch.initial_seed()
    buffers = {name: buffer for name, buffer in model.named_buffers() if buffer.is_meta}
    for name, value in initialiser.values(list(buffers), seed).items():
        become(buffers[name], value)
    for names in names_by_block(model, weights):
        for name in names:
            become(weights[name], deferred(partial(initialiser.read, names, seed, name), weights[name], str(seed)))


class _Initialiser:
    """Runs the model's own initialisation on a copy in which only the wanted tensors have data."""

    def __init__(self, model: nn.Module) -> None:
        empty = {id(each): nn.Parameter(on_meta(each), each.requires_grad) for each in model.parameters()}
        self._model = copy.deepcopy(model, empty | {id(each): on_meta(each) for each in model.buffers()})
        self._latest: dict[str, torch.Tensor] = {}

    def read(self, block: Sequence[str], seed: int, name: str, box: Box) -> torch.Tensor:
        if name not in self._latest:
            self._latest.clear()  # So that two blocks are never held.
            self._latest = self.values(block, seed)
        return self._latest.pop(name)[box]

    @torch.no_grad()
    def values(self, names: Sequence[str], seed: int) -> dict[str, torch.Tensor]:
        model = self._model
        tensors = {**dict(model.named_parameters()), **dict(model.named_buffers())}
        for name in names:
            become(tensors[name], _unset(tensors[name]))
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.manual_seed(xxhash.xxh32_intdigest(f"{seed} {names}".encode()))
            holders = list(_holders_of_data(model, None))
            for module, owner in holders:
                if owner is not None:
                    owner._init_weights(module)  # type: ignore[operator]
            for module, _ in holders:
                own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
                if any(map(_is_unset, own)) and callable(reset := getattr(module, "reset_parameters", None)):
                    reset()
        # An initialisation may have replaced a tensor.
        tensors = {**dict(model.named_parameters()), **dict(model.named_buffers())}
        values = {name: tensors[name].detach() for name in names}
        for name, value in values.items():
            if value.is_meta or _is_unset(value):
                raise SettingError(
                    f"{name!r} is on the meta device, and neither the model's _init_weights nor its module's "
                    f"reset_parameters gives it a value. {_REMEDY}"
                )
            become(tensors[name], on_meta(value))
        return values


def _holders_of_data(module: nn.Module, owner: nn.Module | None) -> Iterator[tuple[nn.Module, nn.Module | None]]:
    """Yield children before parents, as transformers does, each with the nearest model that has `_init_weights`."""
    if all(each.is_meta for each in (*module.parameters(), *module.buffers())):
        return
    owner = module if hasattr(module, "_init_weights") and hasattr(module, "config") else owner
    for child in module.children():
        yield from _holders_of_data(child, owner)
    yield module, owner


def _unset(like: torch.Tensor) -> torch.Tensor:
    """A tensor of values that no initialisation gives."""
    mark = torch.nan if _can_be_nan(like) else False if like.dtype is torch.bool else torch.iinfo(like.dtype).max
    return torch.full(like.shape, mark, dtype=like.dtype, device="cpu")


def _is_unset(tensor: torch.Tensor) -> bool:
    if tensor.is_meta or not tensor.numel():
        return False
    return bool(tensor.isnan().any()) if _can_be_nan(tensor) else torch.equal(tensor, _unset(tensor))


def _can_be_nan(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
