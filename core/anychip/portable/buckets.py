"""Sends many small tensors as a few large ones, since each collective has a fixed cost."""

from collections.abc import Callable, Iterable

import torch
from torch._utils import _take_tensors

from anychip.contracts import Collectives


@torch.no_grad()
def in_buckets(
    tensors: Iterable[torch.Tensor],
    collective: Callable[[torch.Tensor], object],
    bucket_bytes: int = Collectives.bucket_bytes,
) -> None:
    """Run an in-place collective over all the tensors, in flat buckets that each hold one type of tensor."""
    for bucket in _take_tensors(tensors, bucket_bytes):
        if len(bucket) == 1 and bucket[0].is_contiguous():
            collective(bucket[0].detach())
            continue
        flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
        collective(flat)
        for tensor, part in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
            tensor.copy_(part.view_as(tensor))
