"""Divides flattened tensors evenly among a group's ranks, and sends the slices in buckets.

A slice has the tensor's number of elements over the group's size, rounded up. So the last may be short or empty, and
are padded while they travel.
"""

from collections.abc import Iterable, Mapping

import torch
from torch._utils import _take_tensors
from torch.nn import functional

from anychip.contracts import Collectives


def own_slice(tensor: torch.Tensor, group: Collectives) -> torch.Tensor:
    """Return this rank's slice, which shares memory with the tensor if that is contiguous."""
    width = _width(tensor, group)
    return tensor.detach().reshape(-1)[group.rank * width : (group.rank + 1) * width]


@torch.no_grad()
def average_slices(tensors: Iterable[torch.Tensor], group: Collectives) -> None:
    """Overwrite this rank's slice of each contiguous tensor with its mean over the ranks."""
    for bucket in _take_tensors(tensors, group.bucket_bytes):
        widths = [_width(tensor, group) for tensor in bucket]
        rows = [
            _padded(tensor.view(-1), group.size * width).view(group.size, width)
            for tensor, width in zip(bucket, widths, strict=True)
        ]
        means = group.reduce_scatter(_joined(rows).view(-1), "mean")
        for tensor, mean in zip(bucket, means.split(widths), strict=True):
            own = own_slice(tensor, group)
            own.copy_(mean[: len(own)])


@torch.no_grad()
def gather_slices(slices: Mapping[torch.Tensor, torch.Tensor], group: Collectives) -> None:
    """Fill each tensor from all ranks' slices of it. `slices` gives this rank's."""
    for bucket in _take_tensors(slices, group.bucket_bytes):
        widths = [_width(tensor, group) for tensor in bucket]
        own = _joined([_padded(slices[tensor], width) for tensor, width in zip(bucket, widths, strict=True)])
        rows = group.all_gather_even(own).view(group.size, len(own))
        for tensor, columns in zip(bucket, rows.split(widths, dim=1), strict=True):
            tensor.copy_(_unpadded(columns, tensor))


def from_slices(own: torch.Tensor, like: torch.Tensor, group: Collectives) -> torch.Tensor:
    """Return the tensor of `like`'s shape that all ranks' slices make up."""
    return _unpadded(group.all_gather_even(_padded(own, _width(like, group))), like)


def _width(tensor: torch.Tensor, group: Collectives) -> int:
    return -(-tensor.numel() // group.size)


def _padded(flat: torch.Tensor, length: int) -> torch.Tensor:
    return flat if len(flat) == length else functional.pad(flat, (0, length - len(flat)))


def _unpadded(slices: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return slices.reshape(-1)[: like.numel()].view(like.shape)


def _joined(parts: list[torch.Tensor]) -> torch.Tensor:
    """Concatenate along the last dimension. A tensor that fills a bucket alone may be huge, and is not copied."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)
