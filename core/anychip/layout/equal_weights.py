"""Gives all ranks rank 0's weights, since a new head is random and a script may seed each rank differently."""

import hashlib
from collections.abc import Sequence

import numpy as np
import torch
import xxhash
from torch import nn

from anychip.contracts import Collectives
from anychip.layout.deferred import become, is_unread, materialise, origin_of, unread_copy
from anychip.layout.together import require_agreement
from anychip.portable.buckets import in_buckets


def start_from_equal_weights(model: nn.Module, world: Collectives, *, reads_shards: bool) -> set[str]:
    """Broadcast only what differs. Weights that are mapped from a file then stay shared between a host's ranks.

    With `reads_shards`, a weight that some rank does not hold in memory is left unsent. Returns the names of those.
    """
    _require_the_same_model(model, world)
    weights = dict(model.named_parameters())
    tensors = {**weights, **dict(model.named_buffers())}
    # A rank's own number stands for a tensor that it cannot compare.
    digests = [world.rank if (own := _digest(each, reads_shards)) is None else own for each in tensors.values()]
    greatest, negated_least = _largest(world, digests), _largest(world, [-digest for digest in digests])
    differing = [name for name, high, low in zip(tensors, greatest, negated_least, strict=True) if high != -low]
    are_absent = _largest(world, [name in weights and _is_absent(weights[name]) for name in differing])
    unsent = {name for name, is_absent in zip(differing, are_absent, strict=True) if is_absent and reads_shards}
    sent = [tensors[name] for name in differing if name not in unsent]
    for tensor in filter(_is_absent, sent) if world.rank > 0 else ():
        become(tensor, torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu"))
    with world.one_graph():
        in_buckets(map(materialise, sent), world.broadcast)
    return unsent


def _largest(world: Collectives, numbers: Sequence[int]) -> list[int]:
    """The largest that any rank has, in each place."""
    return world.all_reduce(torch.tensor(numbers, dtype=torch.int64, device="cpu"), "max").tolist() if numbers else []


def _is_absent(tensor: torch.Tensor) -> bool:
    return tensor.is_meta or is_unread(tensor)


def _require_the_same_model(model: nn.Module, world: Collectives) -> None:
    weights = list(model.parameters())
    shapes = repr([(tuple(weight.shape), weight.dtype, weight.requires_grad) for weight in weights])
    digest = hashlib.sha256(shapes.encode()).hexdigest()[:8]
    require_agreement(world, {"the model": f"{sum(w.numel() for w in weights):,} parameters (shapes {digest})"})
    if to_dict := getattr(getattr(model, "config", None), "to_dict", None):
        settings = to_dict().items()
        require_agreement(world, {f"config.{k}": repr(v) for k, v in settings if "_name_or_path" not in f"{k}{v}"})


def _digest(tensor: torch.Tensor, reads_shards: bool) -> int | None:
    if is_unread(tensor) and reads_shards:  # No rank is to read all of it.
        return xxhash.xxh3_64_intdigest(origin_of(tensor).encode()) >> 1
    tensor = materialise(unread_copy(tensor)) if is_unread(tensor) else tensor
    is_plain = type(tensor.data) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_quantized
    if not (is_plain and tensor.is_cpu and tensor.numel() > 0):
        return None
    # Not `numpy()`, after which a tensor can never be resized.
    content = np.from_dlpack(tensor.data.contiguous().view(-1)[:, None].view(torch.uint8))
    return xxhash.xxh3_64_intdigest(content.data) >> 1
