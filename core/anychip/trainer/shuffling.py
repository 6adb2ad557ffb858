"""Gives a loader with its own batch sampler the order that the stock Trainer would."""

import copy
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, RandomSampler

from anychip.batching.indexed import EpochSeededSampler
from anychip.batching.steps import loader_like


def with_stock_order(loader: DataLoader[Any], seed: int | None) -> DataLoader[Any]:
    """With a `seed`, a shuffle inside the batch sampler depends on that and the epoch alone."""
    batches: Any = loader.batch_sampler
    if batches is None or loader.batch_size is not None:
        return loader
    if isinstance(batches, BatchSampler) and type(batches).__iter__ is BatchSampler.__iter__:
        # It only counts off rows, so the layout may count them off in its own way.
        return loader_like(loader, sampler=batches.sampler, batch_size=batches.batch_size, drop_last=batches.drop_last)
    if seed is None or type(getattr(batches, "sampler", None)) is not RandomSampler:
        return loader
    batches = copy.copy(batches)
    batches.sampler = EpochSeededSampler(batches.sampler, seed)
    return loader_like(loader, batch_sampler=batches)
