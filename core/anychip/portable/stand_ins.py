"""Has an optimizer update other tensors in its parameters' places, such as their slices or their fp32 copies."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch.optim import Optimizer


@contextmanager
def updating_instead(optimizer: Optimizer, stand_ins: Mapping[torch.Tensor, torch.Tensor]) -> Iterator[None]:
    """Give each parameter's place and state to its stand-in, for the time of the block."""
    _exchange(optimizer, stand_ins)
    try:
        yield
    finally:
        _exchange(optimizer, {stand_in: parameter for parameter, stand_in in stand_ins.items()})


def _exchange(optimizer: Optimizer, successors: Mapping[torch.Tensor, torch.Tensor]) -> None:
    for group in optimizer.param_groups:
        group["params"][:] = [successors.get(each, each) for each in group["params"]]
    for old, new in successors.items():
        optimizer.state[new] = optimizer.state.pop(old, {})
