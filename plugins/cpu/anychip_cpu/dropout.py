"""Dropout from 16 random bits for each element, drawn in bulk. torch's own draws them one by one, on one core."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch.nn import functional

from anychip.contracts import Pass, Speedup, SpeedupContext

_LEVELS = 2**16
# Below this, seeding costs more than it saves.
_FEWEST_ELEMENTS = 4096


def dropout(
    stock: Callable[..., torch.Tensor],
    input: torch.Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
) -> torch.Tensor:
    dropped, count = round(p * _LEVELS), input.numel()
    if not (training and input.is_cpu and 0 < dropped < _LEVELS) or inplace or count < _FEWEST_ELEMENTS:
        return stock(input, p, training, inplace)
    # Seeded from torch's generator, so that checkpoints and recomputed activations get the same mask.
    bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(-(-count // 4))
    levels = torch.from_numpy(bits.view(np.int16))[:count].view(input.shape)
    kept = torch.ge(levels, dropped - _LEVELS // 2, out=input.new_empty(input.shape))
    return input * kept.mul_(_LEVELS / (_LEVELS - dropped))


class CheapDropout(Speedup):
    @contextmanager
    def for_pass(self, how: Pass) -> Iterator[None]:
        stock = functional.dropout
        functional.dropout = partial(dropout, stock)
        try:
            yield
        finally:
            functional.dropout = stock


def create(context: SpeedupContext) -> Speedup | str:
    return CheapDropout() if context.training else "evaluation has no dropout"
