"""Gives all ranks rank 0's weights, since a new head is random and a script may seed each rank differently."""

import hashlib

import numpy as np
import torch
import xxhash
from torch import nn

from anychip.contracts import Collectives
from anychip.layout.deferred import become, is_unread, materialise, origin_of
from anychip.layout.together import require_agreement
from anychip.portable.buckets import in_buckets


def start_from_equal_weights(model: nn.Module, world: Collectives, *, may_wait: bool) -> set[str]:
    """Broadcast only what differs. Weights that are mapped from a file then stay shared between a host's ranks.

    With `may_wait`, those that some rank does not hold in memory are left as they are. Returns their names.
    """
    _require_the_same_model(model, world)
    weights = dict(model.named_parameters())
    tensors = {**weights, **dict(model.named_buffers())}
    # A rank's own number stands for a tensor that it cannot compare.
    digests = [world.rank if (digest := _digest(each)) is None else digest for each in tensors.values()]
    absent = [name in weights and (each.is_meta or is_unread(each)) for name, each in tensors.items()]
    own = torch.tensor([digests, [-digest for digest in digests], absent], dtype=torch.int64, device="cpu")
    found = zip(tensors, *world.all_reduce(own, "max").tolist(), strict=True)
    differing = {name: is_absent for name, greatest, negated_least, is_absent in found if greatest != -negated_least}
    waiting = {name for name, is_absent in differing.items() if is_absent and may_wait}
    sent = [tensors[name] for name in differing if name not in waiting]
    for tensor in sent:
        if world.rank > 0 and (tensor.is_meta or is_unread(tensor)):
            become(tensor, torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu"))
    with world.one_graph():
        in_buckets(map(materialise, sent), world.broadcast)
    return waiting


def _require_the_same_model(model: nn.Module, world: Collectives) -> None:
    weights = list(model.parameters())
    shapes = repr([(tuple(weight.shape), weight.dtype, weight.requires_grad) for weight in weights])
    digest = hashlib.sha256(shapes.encode()).hexdigest()[:8]
    require_agreement(world, {"the model": f"{sum(w.numel() for w in weights):,} parameters (shapes {digest})"})
    if to_dict := getattr(getattr(model, "config", None), "to_dict", None):
        settings = to_dict().items()
        require_agreement(world, {f"config.{k}": repr(v) for k, v in settings if "_name_or_path" not in f"{k}{v}"})


def _digest(tensor: torch.Tensor) -> int | None:
    if is_unread(tensor):
        return xxhash.xxh3_64_intdigest(origin_of(tensor).encode()) >> 1
    is_plain = type(tensor.data) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_quantized
    if not (is_plain and tensor.is_cpu and tensor.numel() > 0):
        return None
    # Not `numpy()`, after which a tensor can never be resized.
    content = np.from_dlpack(tensor.data.contiguous().view(-1)[:, None].view(torch.uint8))
    return xxhash.xxh3_64_intdigest(content.data) >> 1
