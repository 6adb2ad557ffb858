"""Finds the loaders that make each rank's batches themselves, and so must be read as they are."""

import copy
from contextlib import suppress
from typing import Any

import xxhash
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from anychip.batching.indexed import telling_examples
from anychip.batching.steps import Loader, length
from anychip.batching.tensors import same_values
from anychip.contracts import Collectives
from anychip.errors import DataError, warn
from anychip.randomness import restoring_rng


def has_distributed_sampler(loader: Loader, ranks: int) -> bool:
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    if not isinstance(sampler, DistributedSampler):
        return False
    if sampler.num_replicas != ranks:
        raise DataError(
            f"The DistributedSampler deals examples to {sampler.num_replicas} ranks, but {ranks} see different "
            "examples. Remove it: anychip divides the examples itself."
        )
    if repeated := max(0, sampler.total_size - len(loader.dataset)):  # type: ignore[arg-type]
        warn(f"The DistributedSampler repeats {repeated} examples. Remove it, and anychip uses each example once.")
    return True


def makes_own_batches(loader: Loader, group: Collectives) -> bool:
    """Judge a loader that the stock Trainer would read as it is, since nobody prepared it. All ranks call this."""
    has_own_loop = type(loader).__iter__ is not DataLoader.__iter__
    if group.size == 1 or isinstance(loader.dataset, IterableDataset):
        return has_own_loop
    own = (length(loader.dataset), telling_examples(loader.dataset), _digest_of_indices(loader))
    first, *others = group.all_gather_object(own)
    if not all(same_values(first, theirs) for theirs in others):
        return True
    if has_own_loop:
        warn(
            f"Every rank reads all examples of the {type(loader).__name__}, as under the stock Trainer, unless its "
            "__iter__ divides them. To have them divided, give it a DistributedSampler."
        )
    return has_own_loop


def _digest_of_indices(loader: Loader) -> int | None:
    """Tell which examples a sampler would give, in any order. torch's plain ones give the same on every rank."""
    order: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    parts = [each for each in (order, getattr(order, "sampler", None)) if each is not None]
    if all(type(each).__module__ == "torch.utils.data.sampler" for each in parts) and not hasattr(parts[-1], "indices"):
        return None
    with suppress(TypeError, RuntimeError):  # Some cannot be copied.
        order = copy.deepcopy(order, {id(loader.dataset): loader.dataset})  # A sampler may count its passes.
    with restoring_rng():
        indices = list(order) if loader.batch_sampler is None else [index for batch in order for index in batch]
    return xxhash.xxh3_64_intdigest(repr(sorted(map(repr, indices))).encode())
