"""Copies to the host what training would go on to change while it is being written."""

import numpy as np
import torch

from anychip.batching.tensors import map_tensors, tensors_in
from anychip.checkpoints.files import Contents


def can_snapshot(contents: Contents) -> bool:
    """A subclass's copy, such as that of a quantised state, may share its memory."""
    return all(type(tensor.data) is torch.Tensor for tensor in tensors_in(contents))


def snapshot(contents: Contents) -> Contents:
    """Tied weights stay one tensor."""
    distinct = {id(tensor): tensor for tensor in tensors_in(contents)}
    copies = {key: _copied(tensor.detach()) for key, tensor in distinct.items()}
    return dict(map_tensors(lambda tensor: copies[id(tensor)], contents))


def _copied(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.layout is not torch.strided or not tensor.is_contiguous() or not tensor.numel():
        return tensor.to("cpu", copy=True)
    # Page faults are most of a copy's time, and numpy asks for huge pages where torch does not.
    memory = torch.from_numpy(np.empty(tensor.nbytes, np.uint8))
    return memory.view(tensor.dtype).view(tensor.shape).copy_(tensor)
