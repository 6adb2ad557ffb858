"""Presents a hand-written loop's batch and loss function to the engine."""

from collections import UserDict
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import CellType

import torch
from torch import nn

from anychip.batching.prepared_loader import CurrentBatch
from anychip.batching.steps import MicroBatch
from anychip.batching.tensors import IGNORED, Batch, Columns, example_count, map_tensors, tensors_in
from anychip.checks.objective import Objective
from anychip.checks.weighting import class_labels
from anychip.errors import SettingError

LossFunction = Callable[[nn.Module, Batch], torch.Tensor]


@dataclass(kw_only=True)
class LoopObjective(Objective):
    #: The loss function of the step in hand, and its batch as the loop gave it.
    function: LossFunction | None = None
    given: Batch = None

    def loss(self, model: nn.Module, batch: Columns, device: torch.device) -> torch.Tensor:
        if self.function is None:
            return super().loss(model, batch, device)
        loss = self.function(model, self._shaped_as_given(batch))
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
            raise SettingError(f"The loss function returned {found}. Return one number as a tensor, such as a mean.")
        return loss

    def _shaped_as_given(self, columns: Columns) -> Batch:
        if isinstance(self.given, UserDict):  # Such as a BatchEncoding, whose columns may be read as attributes.
            return type(self.given)(columns)
        values = iter(columns.values())
        return columns if isinstance(self.given, Mapping) else _map_columns(lambda _: next(values), self.given)


def identity_of(function: LossFunction | None) -> Hashable:
    """What tells one loss function from another. A lambda or a partial that each step makes anew stays the same."""
    if function is not None and not callable(function):
        raise SettingError(f"The loss function is a {type(function).__name__}. Give a function of a model and a batch.")
    return _identity(function, depth=3)


def _identity(function: object, depth: int) -> Hashable:
    """Its code, its options such as `reduction`, and the identities of the functions that it was made from."""
    if isinstance(function, partial):
        held = [function.func, *function.args, *function.keywords.values()]
        options = [each for each in held if isinstance(each, str | bool)]
    else:
        held = [_contents(cell) for cell in getattr(function, "__closure__", None) or ()]
        options = [str(getattr(function, "reduction", None))]
    inner = [_identity(each, depth - 1) for each in held if callable(each) and depth]
    code: object = getattr(function, "__code__", type(function))
    return (code, *options, *inner)


def _contents(cell: CellType) -> object:
    with suppress(ValueError):  # Its variable has no value yet.
        return cell.cell_contents
    return None


def as_micro_batch(batch: Batch, current: CurrentBatch) -> MicroBatch:
    """Take a loop's batch to the host, with a name for each column."""

    def on_host(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.requires_grad:
            raise SettingError("A tensor in the batch requires gradients. Compute it inside the loss function.")
        # The loader's original saves a read of the device, unless the loop has changed the tensor in place.
        is_unchanged = tensor in current.originals and not tensor._version
        return current.originals[tensor] if is_unchanged else tensor.cpu()

    columns = map_tensors(on_host, batch)
    if not isinstance(columns, Mapping):
        items: list[Batch] = []
        _map_columns(items.append, columns)
        # torch's collator gives a column of text as a tuple.
        columns = {f"item {n}": list(item) if isinstance(item, tuple) else item for n, item in enumerate(items)}
    size, collated = example_count(columns), current.collated
    # A collator may have paired or packed the examples, so the loader knows best how many there are.
    return MicroBatch(columns, collated.size if collated and example_count(collated.batch) == size else size)


def guess_label_names(batch: Columns) -> list[str]:
    """The column that is named for labels, else one that holds -100, else the last one of integers."""
    if "labels" in batch or "shift_labels" in batch:
        return []
    integers = class_labels(batch, [name for name in batch if not str(name).endswith(("input_ids", "_mask"))])
    # Bytes are pixels, among which 156 would equal -100.
    integers = {
        name: values for name, values in integers.items() if values.dtype is not torch.uint8 or values.ndim == 1
    }
    return [name for name, values in integers.items() if values.eq(IGNORED).any()][-1:] or list(integers)[-1:]


def _map_columns(function: Callable[[Batch], Batch], batch: Batch) -> Batch:
    """Replace each item of nested lists and tuples. One without tensors, such as a list of texts, is one column."""
    if not isinstance(batch, list | tuple) or not tensors_in(batch):
        return function(batch)
    items = [_map_columns(function, item) for item in batch]
    return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
