"""Keeps the probes of a loss out of the figures that a subclass gathers in `compute_loss`, as TRL's trainers do."""

import random
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import nn

from anychip.layout.running_statistics import holds_plain_numbers

_DEEPEST = 3
_LARGEST_TENSOR = 2**20


@contextmanager
def restoring_counters(trainer: object, but: Collection[str]) -> Iterator[None]:
    """Put back its attributes, except `but`, with the containers, generators and small tensors in them."""
    own = {name: value for name, value in vars(trainer).items() if name not in but}
    undo = [step for value in own.values() for step in _undoing(value, _DEEPEST)]
    try:
        yield
    finally:
        for name in vars(trainer).keys() - {*own, *but}:
            del vars(trainer)[name]
        vars(trainer).update(own)
        for step in undo:
            step()


def _undoing(value: object, depth: int) -> Iterator[Callable[[], object]]:
    """In place, since a callback may hold the same container."""
    if isinstance(value, torch.Tensor):
        is_plain = holds_plain_numbers(value) and not (value.requires_grad or value.is_inference())
        if is_plain and value.numel() <= _LARGEST_TENSOR:
            saved, version = value.clone(), value._version
            yield lambda: value._version == version or value.copy_(saved)
    elif rewind := _rewinding(value):
        yield rewind
    elif isinstance(value, nn.Module):  # Such as a loss with a running prior.
        for module in filter(lambda each: each._buffers, value.modules()):
            yield from _undoing(module._buffers, 1)
    elif isinstance(value, list | deque):
        items = list(value)
        yield value.clear
        yield lambda: value.extend(items)
    elif isinstance(value, dict) and type(value) in (dict, defaultdict, Counter) and depth:
        entries = dict(value)
        yield value.clear
        yield lambda: value.update(entries)
        for entry in entries.values():
            yield from _undoing(entry, depth - 1)


def _rewinding(value: object) -> Callable[[], object] | None:
    """What puts a random generator back to where it is now."""
    if isinstance(value, torch.Generator):
        return partial(value.set_state, value.get_state())
    if isinstance(value, np.random.RandomState):
        return partial(value.set_state, value.get_state())
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    return partial(value.setstate, value.getstate()) if type(value) is random.Random else None
