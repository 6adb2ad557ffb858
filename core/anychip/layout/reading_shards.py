"""Shards a model and then reads its weights, so that no rank holds more than its shards and one full weight."""

import torch
from torch import nn

from anychip.contracts import Backend, Collectives, ModelParallel
from anychip.errors import warn
from anychip.layout.deferred import WAS_DEFERRED, become, is_unread, materialise, on_meta, unread_copy

_WORTH_A_WARNING_BYTES = 2**30


def reads_shards(sharding: ModelParallel | None) -> bool:
    return getattr(sharding, "reads_shards", False)


def shard_and_read(
    model: nn.Module, sharding: ModelParallel, unsent: set[str], world: Collectives, backend: Backend
) -> None:
    """Shard the model, and give values to its deferred weights and to the `unsent` ones, which rank 0 has."""
    _warn_if_read_early(model)
    late: dict[str, nn.Parameter] = {}
    for name, weight in model.named_parameters():
        if reads_shards(sharding) and (is_unread(weight) or name in unsent):
            late[name] = weight
        else:
            materialise(weight)
    if not late:
        sharding.shard(model)
        return
    full = {name: unread_copy(weight) if is_unread(weight) else weight.detach() for name, weight in late.items()}
    for weight in late.values():
        become(weight, on_meta(weight))

    def read(name: str) -> torch.Tensor:
        own = full.pop(name)
        if name not in unsent:
            return own
        # A lazy device would compile a broadcast for each shape.
        device = torch.device("cpu") if backend.capabilities.lazy else backend.device
        if world.rank == 0:
            return world.broadcast(materialise(own).to(device))
        return world.broadcast(torch.empty(own.shape, dtype=own.dtype, device=device))

    sharding.shard_from(model, read)


def _warn_if_read_early(model: nn.Module) -> None:
    sizes = {weight: weight.numel() * weight.element_size() for weight in model.parameters()}
    early = sum(size for weight, size in sizes.items() if getattr(weight, WAS_DEFERRED, False))
    if early > max(_WORTH_A_WARNING_BYTES, sum(sizes.values()) / 2):
        warn(
            f"{early / 2**30:.1f} GiB of weights were used before the model was sharded, so this rank has read them in "
            "full. Give load_model the dtype in place of calling model.to(), and leave placing to anychip."
        )
