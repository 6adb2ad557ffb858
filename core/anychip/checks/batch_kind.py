"""The columns and padding of the batch on which speed-ups were probed, and whether a later batch has them too."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch

from anychip.batching.padding import Padding
from anychip.batching.tensors import (
    IGNORED,
    Batch,
    Columns,
    example_count,
    named_columns,
    take_examples,
    tensor_columns,
    with_columns,
)

T = TypeVar("T")

_MASK = "attention_mask"
_MOST_TOKENS = 24
_SHARES_OF_WIDTH = (1.0, 0.3, 0.55, 0.1)
_NEVER_POSITIONS = ("labels", "decoder_input_ids", "decoder_attention_mask")


@dataclass(frozen=True)
class BatchKind:
    columns: list[str]
    #: What each column along the tokens has at the padded positions. Empty unless the padding is all on the right.
    fillers: dict[str, float]

    @classmethod
    def of(cls, batch: Columns, padding: Padding) -> "BatchKind":
        columns, fillers = tensor_columns(batch), {}
        for prefix, text in _texts(columns).items():
            along = next((names for names in padding.sequences(text) if _MASK in names), [])
            padded = text[_MASK] == 0
            for name in along:
                fillers[prefix + name] = text[name][padded][0].item() if padded.any() else padding.filler(name)
        kind = cls(sorted(batch), fillers)
        return kind if kind.is_padded_alike(batch) else cls(sorted(batch), {})

    def has_columns_of(self, batch: Batch) -> bool:
        return isinstance(batch, Mapping) and sorted(batch) == self.columns

    def is_padded_alike(self, batch: Columns) -> bool:
        columns = tensor_columns(batch)
        if not self.fillers or not self.fillers.keys() <= columns.keys():
            return False
        for prefix, fillers in _texts(self.fillers).items():
            mask = columns[prefix + _MASK]
            if not _is_on_the_right(mask):
                return False
            real, pairs = mask != 0, ((columns[prefix + name], filler) for name, filler in fillers.items())
            if not all(column.shape == mask.shape and (real | (column == filler)).all() for column, filler in pairs):
                return False
        return True

    def sample(self, batch: Columns) -> Columns:
        """Make four short examples of uneven lengths. Each keeps its end, where a completion's labels are."""
        size = example_count(batch)
        few = take_examples(batch, [index % size for index in range(len(_SHARES_OF_WIDTH))])
        columns = tensor_columns(few)
        # Any other column might point at a position.
        most = math.inf if named_columns(few).keys() - {*self.fillers, *_NEVER_POSITIONS} else _MOST_TOKENS
        for prefix, fillers in _texts(self.fillers).items():
            lengths = columns[prefix + _MASK].ne(0).sum(1).tolist()
            width = int(min(columns[prefix + _MASK].shape[1], most))
            kept = [
                min(length, max(2, round(width * share)))
                for length, share in zip(lengths, _SHARES_OF_WIDTH, strict=True)
            ]
            for name, filler in fillers.items():
                column = columns[prefix + name]
                columns[prefix + name] = short = column.new_full((len(kept), width), filler)
                for row, (length, count) in enumerate(zip(lengths, kept, strict=True)):
                    short[row, :count] = column[row, length - count : length]
        if "labels" in self.fillers and (columns["labels"] == IGNORED).all() and (batch["labels"] != IGNORED).any():
            columns["labels"][0, columns[_MASK][0].ne(0).sum() - 1] = batch["labels"][batch["labels"] != IGNORED][0]
        return with_columns(few, columns)


def _texts(columns: Mapping[str, T]) -> dict[str, dict[str, T]]:
    """Divide the columns among a batch's texts. Each has a mask and a prefix, as in "query_attention_mask"."""
    prefixes = [name.removesuffix(_MASK) for name in columns if name.endswith(_MASK)]
    texts: dict[str, dict[str, T]] = {
        prefix: {} for prefix in prefixes if f"{prefix}input_ids" in columns and prefix != "decoder_"
    }
    for name, column in columns.items():
        if (prefix := max(filter(name.startswith, texts), key=len, default=None)) is not None:
            texts[prefix][name.removeprefix(prefix)] = column
    return texts


def _is_on_the_right(mask: torch.Tensor) -> bool:
    real = mask != 0
    return mask.ndim == 2 and bool(real[:, 0].all()) and not (real[:, 1:] & ~real[:, :-1]).any()
