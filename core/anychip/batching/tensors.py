"""Helpers for batches, which may be any nesting of mappings, lists and tuples."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from functools import cache
from typing import Any

import numpy as np
import torch

from anychip.contracts import Backend
from anychip.errors import warn


def map_tensors(function: Callable[[torch.Tensor], Any], data: Any) -> Any:
    """A copy of `data`, with the same types of container, in which `function` has replaced each tensor."""
    if isinstance(data, torch.Tensor):
        return function(data)
    if isinstance(data, Mapping):
        # Copying keeps what is beside the items, such as a BatchEncoding's encodings.
        mapped = copy.copy(data) if isinstance(data, MutableMapping) else {}
        for key, value in data.items():
            mapped[key] = map_tensors(function, value)
        return mapped
    if isinstance(data, list | tuple):
        items = [map_tensors(function, item) for item in data]
        return type(data)(*items) if hasattr(data, "_fields") else type(data)(items)
    return data


def to_device(batch: Any, backend: Backend) -> Any:
    if not backend.capabilities.float64:
        named = batch.items() if isinstance(batch, Mapping) else [("a batch", batch)]
        for name, value in named:
            if any(getattr(leaf, "dtype", None) is torch.float64 for leaf in leaves(value)):
                warn_of_float64(name, backend)
        batch = map_tensors(lambda tensor: tensor.float() if tensor.dtype is torch.float64 else tensor, batch)
    return map_tensors(backend.move, batch)


@cache
def warn_of_float64(name: str, backend: Backend) -> None:
    """Cached, so that each tensor is named once."""
    warn(f"The {backend.name} backend has no float64, so {name!r} is cast to float32.")


def leaves(data: Any) -> Iterator[Any]:
    if isinstance(data, Mapping | list | tuple):
        for item in data.values() if isinstance(data, Mapping) else data:
            yield from leaves(item)
    else:
        yield data


def row_count(batch: Any) -> int:
    """The first dimension of the batch's first tensor; 1 if it has none."""
    arrays = (leaf for leaf in leaves(batch) if isinstance(leaf, torch.Tensor | np.ndarray) and leaf.ndim)
    return next((len(array) for array in arrays), 1)


def take_rows(batch: Mapping[str, Any], chosen: list[int], rows: int) -> dict[str, Any]:
    """Some of a batch's `rows`. What does not run along them is kept as it is."""

    def take(value: Any) -> Any:
        if isinstance(value, torch.Tensor | np.ndarray) and value.ndim and len(value) == rows:
            return value[chosen]
        if isinstance(value, list) and len(value) == rows:
            return [value[row] for row in chosen]
        return take_rows(value, chosen, rows) if isinstance(value, Mapping) else value

    return {name: take(value) for name, value in batch.items()}


def same_values(first: Any, second: Any) -> bool:
    """Whether two structures hold equal data. Objects that cannot be compared by value count as equal."""
    ours, theirs = list(leaves(first)), list(leaves(second))
    return len(ours) == len(theirs) and all(map(_same_leaf, ours, theirs))


def _same_leaf(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor | np.ndarray | np.generic | float):
        first, second = (leaf.double() if isinstance(leaf, torch.Tensor) else leaf for leaf in (first, second))
        return np.asarray(first).tobytes() == np.asarray(second).tobytes()
    return inspect.getattr_static(first, "__eq__") is object.__eq__ or bool(first == second)
