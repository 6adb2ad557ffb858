"""Gives all ranks rank 0's weights, since a new head is random and a script may seed each rank differently."""

import hashlib

import numpy as np
import torch
import xxhash
from torch import nn

from anychip.contracts import Collectives
from anychip.layout.together import require_agreement
from anychip.portable.buckets import in_buckets


def start_from_equal_weights(model: nn.Module, world: Collectives) -> None:
    """Broadcast only what differs. Weights that are mapped from a file then stay shared between a host's ranks."""
    _require_the_same_model(model, world)
    tensors = [*model.parameters(), *model.buffers()]
    # A rank's own number stands for a tensor that it cannot compare.
    digests = torch.tensor(
        [_digest(each) if _is_in_host_memory(each) else world.rank for each in tensors], device="cpu"
    )
    greatest, negated_least = world.all_reduce(torch.stack([digests, -digests]), "max")
    differing = [each for each, differs in zip(tensors, greatest != -negated_least, strict=True) if differs]
    # Under `accelerate launch --use_fsdp`, only rank 0 loads the weights.
    for weight in model.parameters():
        if weight.is_meta and world.rank > 0:
            empty = nn.Parameter(torch.empty_like(weight, device="cpu"), weight.requires_grad)
            torch.utils.swap_tensors(weight, empty)
    with world.one_graph():
        in_buckets(differing, world.broadcast)


def _require_the_same_model(model: nn.Module, world: Collectives) -> None:
    weights = list(model.parameters())
    shapes = repr([(tuple(weight.shape), weight.dtype, weight.requires_grad) for weight in weights])
    digest = hashlib.sha256(shapes.encode()).hexdigest()[:8]
    require_agreement(world, {"the model": f"{sum(w.numel() for w in weights):,} parameters (shapes {digest})"})
    if to_dict := getattr(getattr(model, "config", None), "to_dict", None):
        settings = to_dict().items()
        require_agreement(world, {f"config.{k}": repr(v) for k, v in settings if "_name_or_path" not in f"{k}{v}"})


def _is_in_host_memory(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor.data) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_quantized
    return is_plain and tensor.is_cpu and tensor.numel() > 0


def _digest(tensor: torch.Tensor) -> int:
    # Not `numpy()`, after which a tensor can never be resized.
    content = np.from_dlpack(tensor.data.contiguous().view(-1)[:, None].view(torch.uint8))
    return xxhash.xxh3_64_intdigest(content.data) >> 1
