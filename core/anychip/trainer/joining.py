"""Joins the outputs of an evaluation's micro-batches, in the order of their examples."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from anychip.batching.tensors import IGNORED, Batch, first_dimensions, leaves
from anychip.errors import SettingError

#: Whichever of "predictions", "label_ids", "inputs" and "losses" there are.
Outputs = dict[str, Batch]
#: The keys and indices that lead to a value in the outputs.
_Place = tuple[object, ...]
#: A step's outputs of more bytes than this are copied only once, at the end.
_MOST_BYTES_JOINED_EARLY = 2**20
#: Each kept part has over this many times the examples of the next, so their number grows with the logarithm.
_PART_RATIO = 8


class OutputJoiner:
    """Tensors are padded and concatenated. A list has either an item for each example, or several columns."""

    def __init__(self, gathers_objects: bool) -> None:
        self._gathers_objects = gathers_objects
        self._holds_examples: dict[_Place, bool] = {}

    def join(self, outputs: Sequence[Outputs], sizes: Sequence[int]) -> Outputs:
        """`sizes` has the number of examples behind each of the outputs."""
        return self._join(outputs, sizes, ()) if outputs else {}

    def _join(self, parts: Sequence[Batch], sizes: Sequence[int], place: _Place) -> Batch:
        first: Batch = parts[0]
        kind: Batch = type(first)
        if isinstance(first, list) and self._lists_hold_examples(parts, sizes, place):
            return [item for part in parts for item in part]
        if isinstance(first, Mapping):
            joined = {key: self._join([part[key] for part in parts], sizes, (*place, key)) for key in first}
            return kind(joined) if len(parts) > 1 else first
        if isinstance(first, list | tuple):
            columns = [self._join(each, sizes, (*place, n)) for n, each in enumerate(zip(*parts, strict=False))]
            return kind(columns) if len(parts) > 1 else first
        if len(parts) > 1 and not isinstance(first, torch.Tensor | np.ndarray):
            raise SettingError(
                f"The evaluation's {place[0]} hold a {kind.__name__}, which cannot be joined across batches. Return "
                "only tensors from preprocess_logits_for_metrics, or leave that output out with ignore_keys."
            )
        return _concatenated(parts) if len(parts) > 1 else first

    def _lists_hold_examples(self, lists: Sequence[list[Batch]], sizes: Sequence[int], place: _Place) -> bool:
        if self._gathers_objects and len(place) == 1:
            return True
        pairs = list(zip(lists, sizes, strict=True))
        if any(len(each) != size for each, size in pairs):
            self._holds_examples[place] = False
        elif len(set(sizes)) > 1 or any(set(first_dimensions(each)) != {size} for each, size in pairs):
            self._holds_examples[place] = True
        # Otherwise both readings fit, as for two images with two boxes each. Earlier batches may have told.
        if place in self._holds_examples:
            return self._holds_examples[place]
        return place[0] != "predictions" and (sizes[0] == 1 or isinstance(lists[0][0], Mapping))


class KeptOutputs:
    """The outputs of an evaluation's steps so far. Small ones are joined as they come, if they are to be joined at all.

    In glibc's heap a small tensor can keep the freed block beside it from being used again. With one left by each
    step, an evaluation on the CPU would grow by a batch of logits a step.
    """

    def __init__(self, joiner: OutputJoiner, *, joins: bool) -> None:
        self._joiner, self._joins = joiner, joins
        self._parts: list[Outputs] = []
        self._sizes: list[int] = []

    def add(self, outputs: Outputs, size: int) -> None:
        self._parts.append(outputs)
        self._sizes.append(size)
        if not self._joins or _has_list(outputs) or _bytes(outputs) > _MOST_BYTES_JOINED_EARLY:
            return
        while len(self._sizes) > 1 and self._sizes[-2] <= _PART_RATIO * self._sizes[-1]:
            self._parts[-2:] = [self._joiner.join(self._parts[-2:], self._sizes[-2:])]
            self._sizes[-2:] = [sum(self._sizes[-2:])]

    def take(self) -> Outputs:
        """Give up the outputs, joined or as a list with an item for each step."""
        parts, sizes, self._parts, self._sizes = self._parts, self._sizes, [], []
        if self._joins:
            return self._joiner.join(parts, sizes)
        return {name: [part[name] for part in parts] for name in (parts[0] if parts else ())}


def _has_list(outputs: Batch) -> bool:
    """A list waits for the end, since only a later step may tell whether it holds examples or columns."""
    if isinstance(outputs, Mapping | tuple):
        return any(map(_has_list, outputs.values() if isinstance(outputs, Mapping) else outputs))
    return isinstance(outputs, list)


def _bytes(outputs: Outputs) -> int:
    return sum(leaf.nbytes for leaf in leaves(outputs) if isinstance(leaf, torch.Tensor | np.ndarray))


def _concatenated(parts: Sequence[Batch]) -> Batch:
    """Join tensors or arrays along their first dimension and pad the others, with one allocation."""
    parts = [part if part.ndim else part[None] for part in parts]
    first, shapes = parts[0], {tuple(part.shape[1:]) for part in parts}
    is_tensor = isinstance(first, torch.Tensor)
    if len(shapes) == 1:
        return torch.cat(parts) if is_tensor else np.concatenate(parts)
    shape = (sum(map(len, parts)), *map(max, zip(*shapes, strict=True)))
    joined, start = first.new_full(shape, IGNORED) if is_tensor else np.full_like(first, IGNORED, shape=shape), 0
    for part in parts:
        joined[(slice(start, start + len(part)), *map(slice, part.shape[1:]))] = part
        start += len(part)
    return joined
