"""Gathers nested data from all ranks, with its tensors sent as tensors and only the rest pickled."""

import torch

from anychip.batching.tensors import Batch, map_tensors, tensors_in, to_host
from anychip.contracts import Collectives


def all_gather_nested(own: Batch, group: Collectives) -> list[Batch]:
    """Return every rank's data, in rank order. The tensors may differ in number and shape, and go by the host."""
    if group.size == 1:
        return [own]
    outlines = group.all_gather_object(map_tensors(lambda tensor: tensor.to("meta"), own))
    announced, received = tensors_in(outlines), {}
    for dtype in dict.fromkeys(tensor.dtype for tensor in announced):
        flat = [to_host(tensor).flatten() for tensor in tensors_in(own) if tensor.dtype == dtype]
        # As bytes, since a transport need not know every type.
        sent = torch.cat(flat).view(torch.uint8) if flat else torch.empty(0, dtype=torch.uint8, device="cpu")
        sizes = [tensor.numel() for tensor in announced if tensor.dtype == dtype]
        received[dtype] = iter(group.all_gather(sent).view(dtype).split(sizes))
    return [map_tensors(lambda meta: next(received[meta.dtype]).view(meta.shape), outline) for outline in outlines]
