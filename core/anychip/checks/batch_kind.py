"""The columns and padding of the batch on which speed-ups were probed, and whether a later batch has them too."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from anychip.batching.padding import Padding
from anychip.batching.tensors import IGNORED, Batch, Columns, example_count, take_examples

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
        along = next((names for names in padding.sequences(batch) if "attention_mask" in names), [])
        if not along or not _is_on_the_right(batch["attention_mask"]):
            return cls(sorted(batch), {})
        padded = batch["attention_mask"] == 0
        fillers = {name: batch[name][padded][0].item() if padded.any() else padding.filler(name) for name in along}
        kind = cls(sorted(batch), fillers)
        return kind if kind.is_padded_alike(batch) else cls(sorted(batch), {})

    def has_columns_of(self, batch: Batch) -> bool:
        return isinstance(batch, Mapping) and sorted(batch) == self.columns

    def is_padded_alike(self, batch: Columns) -> bool:
        if not self.fillers or not _is_on_the_right(mask := batch["attention_mask"]):
            return False
        real = mask != 0
        return all(
            batch[name].shape == mask.shape and bool((real | (batch[name] == filler)).all())
            for name, filler in self.fillers.items()
        )

    def sample(self, batch: Columns) -> Columns:
        """Make four short examples of uneven lengths. Each keeps its end, where a completion's labels are."""
        size = example_count(batch)
        few = dict(take_examples(batch, [index % size for index in range(len(_SHARES_OF_WIDTH))]))
        lengths = few["attention_mask"].ne(0).sum(1).tolist()
        width = few["attention_mask"].shape[1]
        # Any other column might point at a position.
        width = width if few.keys() - {*self.fillers, *_NEVER_POSITIONS} else min(width, _MOST_TOKENS)
        kept = [
            min(length, max(2, round(width * share))) for length, share in zip(lengths, _SHARES_OF_WIDTH, strict=True)
        ]
        for name, filler in self.fillers.items():
            column, few[name] = few[name], few[name].new_full((len(kept), width), filler)
            for row, (length, count) in enumerate(zip(lengths, kept, strict=True)):
                few[name][row, :count] = column[row, length - count : length]
        if "labels" in self.fillers and (few["labels"] == IGNORED).all() and (batch["labels"] != IGNORED).any():
            few["labels"][0, kept[0] - 1] = batch["labels"][batch["labels"] != IGNORED][0]
        return few


def _is_on_the_right(mask: torch.Tensor) -> bool:
    real = mask != 0
    return mask.ndim == 2 and bool(real[:, 0].all()) and not (real[:, 1:] & ~real[:, :-1]).any()
