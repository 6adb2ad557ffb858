"""Helpers for batches, which may be any nesting of mappings, lists and tuples."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np
import torch

from anychip.contracts import Backend
from anychip.errors import warn
from anychip.host_copies import with_host_copy

#: Whatever a collator returns, or a model computes from it.
Batch: TypeAlias = Any
#: A batch with named columns, most of them tensors whose first dimension runs along the examples.
Columns: TypeAlias = Mapping[str, Any]

#: The label that a loss ignores.
IGNORED = -100


def map_tensors(function: Callable[[torch.Tensor], object], data: Batch) -> Batch:
    """Copy `data` with the same types of container, and replace each tensor by what `function` makes of it."""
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


def to_device(batch: Batch, backend: Backend) -> Batch:
    if not backend.capabilities.float64:
        named = batch.items() if isinstance(batch, Mapping) else [("a batch", batch)]
        for name, value in named:
            if any(tensor.dtype is torch.float64 for tensor in tensors_in(value)):
                warn_of_float64(name, backend)
        batch = map_tensors(lambda tensor: tensor.float() if tensor.dtype is torch.float64 else tensor, batch)
    return map_tensors(lambda tensor: with_host_copy(backend.move(tensor), tensor), batch)


def to_host(data: Batch) -> Batch:
    return map_tensors(lambda tensor: tensor.detach().cpu(), data)


@cache
def warn_of_float64(name: str, backend: Backend) -> None:
    """Warn that a tensor is cast, once for each name."""
    warn(f"The {backend.name} backend has no float64, so {name!r} is cast to float32.")


def leaves(data: Batch) -> Iterator[object]:
    if isinstance(data, torch.Tensor):  # First, since a test for an abstract class is slow.
        yield data
    elif isinstance(data, Mapping | list | tuple):
        for item in data.values() if isinstance(data, Mapping) else data:
            yield from leaves(item)
    else:
        yield data


def tensors_in(data: Batch) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(data) if isinstance(leaf, torch.Tensor)]


def named_columns(batch: Batch) -> dict[str, Any]:
    """The batch's columns. Those of a mapping inside it have names such as "query.input_ids"."""
    found = {}
    for name, value in batch.items() if isinstance(batch, Mapping) else ():
        if isinstance(value, Mapping):
            found.update({f"{name}.{inner}": each for inner, each in named_columns(value).items()})
        elif isinstance(name, str):
            found[name] = value
    return found


def with_columns(batch: Columns, columns: Columns, prefix: str = "") -> Columns:
    """Copy the batch, with these columns in place of those that `named_columns` names so."""
    changed = copy.copy(batch) if isinstance(batch, MutableMapping) else dict(batch)
    for key, value in batch.items():
        name = f"{prefix}{key}"
        is_nested = isinstance(value, Mapping)
        changed[key] = with_columns(value, columns, f"{name}.") if is_nested else columns.get(name, value)
    return changed


def tensor_columns(batch: Batch) -> dict[str, torch.Tensor]:
    return {name: each for name, each in named_columns(batch).items() if isinstance(each, torch.Tensor) and each.ndim}


def first_dimensions(batch: Batch) -> Iterator[int]:
    return (len(leaf) for leaf in leaves(batch) if isinstance(leaf, torch.Tensor | np.ndarray) and leaf.ndim)


def example_count(batch: Batch) -> int:
    """The first dimension of the batch's first tensor, or 1 if it has none."""
    return next(first_dimensions(batch), 1)


def is_table(batch: Batch, size: int) -> bool:
    """Whether `take_examples` can tell a batch's `size` examples apart, as it cannot if they are packed or paired."""

    def runs_along(column: object) -> bool:
        if isinstance(column, torch.Tensor):
            return column.shape[:1] in ((), (size,))
        if isinstance(column, Mapping):
            return all(map(runs_along, column.values()))
        if isinstance(column, list | tuple):
            one_each = isinstance(column, list) and len(column) == size
            return one_each or _is_columns(column, size) or not list(first_dimensions(column))
        return set(first_dimensions(column)) <= {size}

    return isinstance(batch, Mapping) and example_count(batch) == size and runs_along(batch)


def _is_columns(items: Sequence[object], size: int) -> bool:
    """Whether each item is a tensor that runs along the examples, as with two views of each image."""
    return all(isinstance(item, torch.Tensor) and item.shape[:1] == (size,) for item in items)


def take_examples(batch: Columns, chosen: list[int]) -> Columns:
    """Select some of a batch's examples. A column that does not run along them is kept as it is."""
    size = example_count(batch)

    def take(value: Batch) -> Batch:
        if isinstance(value, torch.Tensor | np.ndarray) and value.ndim and len(value) == size:
            return value[chosen]
        if isinstance(value, list | tuple) and _is_columns(value, size):
            return map_tensors(take, value)
        if isinstance(value, list) and len(value) == size:
            return [value[index] for index in chosen]
        return {name: take(inner) for name, inner in value.items()} if isinstance(value, Mapping) else value

    return {name: take(value) for name, value in batch.items()}


def same_values(first: object, second: object) -> bool:
    """Whether two structures hold equal data. Objects that cannot be compared by value count as equal."""
    ours, theirs = list(leaves(first)), list(leaves(second))
    return len(ours) == len(theirs) and all(map(_same_leaf, ours, theirs))


def _same_leaf(first: object, second: object) -> bool:
    if isinstance(first, torch.Tensor | np.ndarray | np.generic | float):
        first, second = (leaf.double() if isinstance(leaf, torch.Tensor) else leaf for leaf in (first, second))
        return np.asarray(first).tobytes() == np.asarray(second).tobytes()
    return inspect.getattr_static(first, "__eq__") is object.__eq__ or bool(first == second)
