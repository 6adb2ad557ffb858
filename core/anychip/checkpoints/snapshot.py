"""Copies to the host what training would go on to change while it is being written."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch

from anychip.batching.tensors import map_tensors, tensors_in
from anychip.checkpoints.files import Contents

T = TypeVar("T")


def can_snapshot(contents: Contents) -> bool:
    """A subclass's copy, such as that of a quantised state, may share its memory."""
    return all(type(tensor.data) is torch.Tensor for tensor in tensors_in(contents))


@dataclass(frozen=True)
class Snapshot:
    contents: Contents
    buffers: list[torch.Tensor]


class SnapshotMemory:
    """Keeps a run's buffers from save to save, since page faults are most of the time of a copy into new memory."""

    def __init__(self) -> None:
        self._free: dict[int, list[torch.Tensor]] = defaultdict(list)

    def snapshot(self, contents: Contents) -> Snapshot:
        """Copy the contents. Tied weights stay one tensor."""
        buffers = []

        def copied(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.layout is not torch.strided or not tensor.is_contiguous() or not tensor.numel():
                return tensor.to("cpu", copy=True)
            buffers.append(self._buffer(tensor.nbytes))
            return buffers[-1].view(tensor.dtype).view(tensor.shape).copy_(tensor)

        distinct = {id(tensor): tensor for tensor in tensors_in(contents)}
        copies = {key: copied(tensor.detach()) for key, tensor in distinct.items()}
        return Snapshot(dict(map_tensors(lambda tensor: copies[id(tensor)], contents)), buffers)

    def _buffer(self, size: int) -> torch.Tensor:
        # numpy asks for huge pages where torch does not.
        return free.pop() if (free := self._free[size]) else torch.from_numpy(np.empty(size, np.uint8))

    def write(self, write: Callable[[Contents], T], snapshot: Snapshot) -> T:
        """Write a snapshot. Only then may another have its buffers."""
        written = write(snapshot.contents)
        for buffer in snapshot.buffers:
            self._free[len(buffer)].append(buffer)
        return written

    def clear(self) -> None:
        self._free.clear()
