"""Measures a batch's widths, and widens it as its collator would have beside a longer example."""

import copy
import logging
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch.nn import functional

from anychip.attributes import replaced
from anychip.batching.steps import Collate
from anychip.batching.tensors import IGNORED, Batch, Columns, example_count, tensor_columns, with_columns
from anychip.randomness import restoring_rng

logger = logging.getLogger(__name__)

_MASK = "attention_mask"
#: The size of each dimension that a collator may pad, under a name such as "input_ids.1".
Widths = dict[str, int]


def widths_of(batch: Batch) -> Widths:
    size = example_count(batch)
    return {
        f"{name}.{dimension}": values.shape[dimension]
        for name, values in tensor_columns(batch).items()
        # A column that does not begin with the examples may have them second.
        for dimension in range(1 if len(values) == size else 2, values.ndim)
    }


def widest(several: Iterable[Widths]) -> Widths:
    largest: Widths = {}
    for widths in several:
        largest |= {name: max(width, largest.get(name, 0)) for name, width in widths.items()}
    return largest


@dataclass(frozen=True)
class Filling:
    """How a collator pads. A column that was never seen padded gets the usual value, on the right."""

    token: int = 0
    values: dict[str, float] = field(default_factory=dict)
    on_the_left: list[str] = field(default_factory=list)

    def value(self, column: str) -> float:
        usual = IGNORED if "labels" in column else self.token if column.endswith("input_ids") else 0
        return self.values.get(column, usual)

    def merged(self, other: "Filling") -> "Filling":
        return Filling(self.token, other.values | self.values, sorted({*self.on_the_left, *other.on_the_left}))

    def widen(self, batch: Batch, widths: Widths) -> Batch:
        missing = {name: max(widths.get(name, 0) - width, 0) for name, width in widths_of(batch).items()}
        if not any(missing.values()):
            return batch
        wide = {}
        for name, values in tensor_columns(batch).items():
            sides = [[0, missing.get(f"{name}.{dimension}", 0)] for dimension in reversed(range(values.ndim))]
            if name in self.on_the_left:
                sides[0].reverse()
            wide[name] = functional.pad(values, [amount for pair in sides for amount in pair], value=self.value(name))
        return with_columns(batch, wide)

    def seen_in(self, batch: Batch, columns: Iterable[str]) -> "Filling":
        """Add what a batch shows of how these columns are padded."""
        tensors, found = tensor_columns(batch), self
        # A mask belongs to the columns whose names start as its own does, as with "decoder_".
        masks = {name.removesuffix(_MASK): each for name, each in tensors.items() if name.endswith(_MASK)}
        for name in tensors.keys() & set(columns):
            values = tensors[name]
            along = [start for start, mask in masks.items() if mask.shape == values.shape[: mask.ndim]]
            starts = [start for start in along if name.startswith(start)]
            mask = masks[max(starts, key=len)] if starts else None
            padded = values[mask == 0].unique() if mask is not None else values[:0]
            # A target may have its input's width by chance, so labels that end as usual are believed first.
            ends_ignored = _ends_with(values, IGNORED) and IGNORED not in padded
            if mask is not None and len(padded) == 1 and not ends_ignored:
                left = [name] if mask[..., -1].all() and mask.ndim == values.ndim else []
                found = found.merged(Filling(self.token, {name: padded.item()}, left))
            elif ends := [value for value in (IGNORED, self.value(name), 0) if _ends_with(values, value)]:
                found = found.merged(Filling(self.token, {name: ends[0]}))
        return found

    def asked_of(self, collate: Collate, batch: Columns, columns: Iterable[str]) -> "Filling":
        """Add how the collator pads a shortened copy of an example, where it takes its own output as input."""
        columns, forms = set(columns), list[Callable[[torch.Tensor], object]]([torch.clone, torch.Tensor.tolist])
        example = {name: values[0] for name, values in tensor_columns(batch).items() if len(values)}
        shorter = {name: values[..., :-1] if name in columns else values for name, values in example.items()}
        # A collator that masks at random may have a generator of its own, on which a resume depends.
        inner = getattr(collate, "data_collator", collate)
        own = {"generator": inner.generator} if hasattr(inner, "generator") else {}
        for form in forms:
            try:
                with restoring_rng(), replaced(inner, **copy.deepcopy(own)), warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    pair = [{name: form(values) for name, values in each.items()} for each in (example, shorter)]
                    return self.seen_in(collate(pair), columns)
            except Exception:
                logger.debug("The collator does not take its own output", exc_info=True)
        return self


def _ends_with(values: torch.Tensor, filler: float) -> bool:
    """Whether some example has nothing but `filler` at the end of a dimension."""
    ends = (values.select(dimension, -1) for dimension in range(1, values.ndim) if values.numel())
    return any(bool(end.double().eq(filler).reshape(len(values), -1).all(1).any()) for end in ends)
