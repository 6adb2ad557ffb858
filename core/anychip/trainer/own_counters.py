"""Keeps the probes of a loss out of the figures that a subclass gathers in `compute_loss`, as TRL's trainers do."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

import torch

_DEEPEST = 3
_LARGEST_TENSOR = 2**20


@contextmanager
def restoring_counters(trainer: object, but: Collection[str]) -> Iterator[None]:
    """Afterwards its attributes, and the containers and small tensors among them, are as before, except `but`."""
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
        if not (value.requires_grad or value.is_inference()) and value.numel() <= _LARGEST_TENSOR:
            saved, version = value.clone(), value._version
            yield lambda: value._version == version or value.copy_(saved)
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
