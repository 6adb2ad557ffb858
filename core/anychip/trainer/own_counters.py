"""Keeps the probes of a loss out of the figures that a subclass gathers in `compute_loss`, as TRL's trainers do."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

import torch

_DEEPEST = 3


@contextmanager
def restoring_counters(trainer: object, but: Collection[str]) -> Iterator[None]:
    """Afterwards its numbers, lists and dictionaries are as before, apart from the attributes named in `but`."""
    own = {name: value for name, value in vars(trainer).items() if name not in but}
    counters = {name: value for name, value in own.items() if isinstance(value, int | float | torch.Tensor)}
    undo = [step for value in own.values() for step in _undoing(value, _DEEPEST)]
    try:
        yield
    finally:
        vars(trainer).update(counters)
        for step in undo:
            step()


def _undoing(value: object, depth: int) -> Iterator[Callable[[], object]]:
    """In place, since a callback may hold the same container."""
    if isinstance(value, torch.Tensor) and value.ndim == 0 and not value.requires_grad:
        number = value.clone()
        yield lambda: value.copy_(number)
    elif type(value) is list:
        items = list(value)
        yield lambda: value.__setitem__(slice(None), items)
    elif isinstance(value, dict) and type(value) in (dict, defaultdict, Counter) and depth:
        entries = dict(value)
        yield value.clear
        yield lambda: value.update(entries)
        for entry in entries.values():
            yield from _undoing(entry, depth - 1)
