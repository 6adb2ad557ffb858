"""Sends many small tensors as a few large ones, since each collective has a fixed cost."""

from collections.abc import Callable, Iterable, Iterator

import torch

_BUCKET_BYTES = 32 * 2**20


@torch.no_grad()
def in_buckets(tensors: Iterable[torch.Tensor], collective: Callable[[torch.Tensor], object]) -> None:
    """Run an in-place collective over all the tensors."""
    for bucket in _buckets(tensors):
        flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
        collective(flat)
        for tensor, part in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
            tensor.copy_(part.view_as(tensor))


def _buckets(tensors: Iterable[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    bucket: list[torch.Tensor] = []
    size = 0
    for tensor in tensors:
        if bucket and (
            size + tensor.nbytes > _BUCKET_BYTES or (tensor.dtype, tensor.device) != (bucket[0].dtype, bucket[0].device)
        ):
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        size += tensor.nbytes
    if bucket:
        yield bucket
