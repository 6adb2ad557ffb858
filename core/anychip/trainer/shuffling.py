"""Gives a loader the order that the stock Trainer would."""

import copy
from typing import Any

from torch.utils.data import BatchSampler, RandomSampler

from anychip.batching.indexed import EpochSeededSampler
from anychip.batching.steps import Loader, loader_like


def with_stock_order(loader: Loader, seed: int | None) -> Loader:
    """With a `seed`, a plain shuffle depends on that and the epoch alone."""
    batches: Any = loader.batch_sampler
    sampler = getattr(batches, "sampler", None)
    if reseeds := seed is not None and type(sampler) is RandomSampler:
        sampler = EpochSeededSampler(batches.sampler, seed or 0)
    # Such a batch sampler only counts off examples, so the layout may count them off in its own way.
    only_counts = isinstance(batches, BatchSampler) and type(batches).__iter__ is BatchSampler.__iter__
    if only_counts and (reseeds or loader.batch_size is None):
        return loader_like(loader, sampler=sampler, batch_size=batches.batch_size, drop_last=batches.drop_last)
    if not reseeds:
        return loader
    batches = copy.copy(batches)
    batches.sampler = sampler
    return loader_like(loader, batch_sampler=batches)
