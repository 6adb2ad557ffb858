"""How the losses of a step's micro-batches combine into the loss of the full step."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from anychip.batching.tensors import IGNORED, Batch

Unit = Literal["labels", "next tokens", "rows", "tokens", "later tokens", "sum"]
_OVER_THE_MASK = ("tokens", "later tokens")
_MEANINGS = {
    "labels": "a mean over labels",
    "next tokens": "a mean over predicted tokens",
    "rows": "a mean over rows",
    "tokens": "a mean over unpadded tokens",
    "later tokens": "a mean over unpadded tokens after the first",
    "sum": "a sum",
}


@dataclass(frozen=True)
class Weighting:
    """A micro-batch counts by its share of what the loss is a mean over. Those of a summed loss just add up."""

    unit: Unit
    #: The column that holds the labels.
    column: str | None = None
    #: Whether a probe showed that this reproduces the full batch. `None` if no probe could be run.
    exact: bool | None = None
    #: What a label of each class counts for, where they differ, and a label that is ignored beside the usual one.
    class_weights: tuple[float, ...] = ()
    ignored: int = IGNORED

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "Weighting":
        return cls(**{**saved, "class_weights": tuple(saved.get("class_weights", ()))})

    def counted(self, batch: Batch) -> torch.Tensor | None:
        """The labels or the mask that the loss is a mean over, if it is not one over examples."""
        column = "attention_mask" if self.unit in _OVER_THE_MASK else self.column
        values = batch.get(column) if isinstance(batch, Mapping) else None
        if self.unit in ("rows", "sum") or not isinstance(values, torch.Tensor):
            return None
        return values[..., 1:] if self.unit in ("next tokens", "later tokens") else values

    def count(self, batch: Batch, size: int) -> float:
        """Count what the loss is a mean over, in a batch of `size` examples."""
        if (values := self.counted(batch)) is None:
            return size
        if self.counts_by_class:
            return self.count_classes(*values.unique(return_counts=True))
        return int(values.ne(0 if self.unit in _OVER_THE_MASK else IGNORED).sum())

    @property
    def is_over_labels(self) -> bool:
        return self.unit in ("labels", "next tokens")

    @property
    def counts_by_class(self) -> bool:
        return bool(self.class_weights) or self.ignored != IGNORED

    def count_classes(self, classes: torch.Tensor, counts: torch.Tensor) -> float:
        return math.fsum(
            count * (self.class_weights[label] if self.class_weights else 1)
            for label, count in zip(classes.tolist(), counts.tolist(), strict=True)
            if label not in (IGNORED, self.ignored)
        )

    def weight(self, count: float, total: float) -> float:
        return 1.0 if self.unit == "sum" else count / total

    def __str__(self) -> str:
        ignoring = f", ignoring {self.ignored}" if self.ignored != IGNORED else ""
        return _MEANINGS[self.unit] + (", by class weights" if self.class_weights else "") + ignoring


def class_labels(batch: Batch, names: Sequence[str]) -> dict[str, torch.Tensor]:
    """The columns of a batch that hold classes or token ids, in which -100 means "ignore"."""
    if not isinstance(batch, Mapping):
        return {}
    return {
        name: values
        for name in ("shift_labels", "labels", *names)
        if isinstance(values := batch.get(name), torch.Tensor) and not values.is_floating_point() and values.ndim
    }


def unlabelled(batch: Batch, names: Sequence[str]) -> bool:
    """Whether every label of a batch is ignored, which would make its mean loss 0 / 0."""
    labels = class_labels(batch, names)
    others = [name for name in names if name not in labels and name in batch] if labels else []
    return bool(labels) and not others and all(bool(values.eq(IGNORED).all()) for values in labels.values())


def candidates(batch: Batch, label_names: Sequence[str]) -> list[Weighting]:
    """The weightings that a batch allows, the likeliest first."""
    column, labels = next(iter(class_labels(batch, label_names).items()), (None, None))
    units: list[Unit] = [] if labels is None else ["labels", "next tokens"] if labels.ndim > 1 else ["labels"]
    units.append("rows")
    if isinstance(batch, Mapping) and isinstance(batch.get("attention_mask"), torch.Tensor):
        units += ["tokens", "later tokens"]
    return [Weighting(unit, column) for unit in (*units, "sum")]


class CountsByUnit:
    """What a batch would count for under each weighting, for when that is found only after the batch is gone."""

    def __init__(self, batch: Batch, size: int, label_names: Sequence[str], *, by_class: bool) -> None:
        self._size, choices = size, candidates(batch, label_names)
        self.likeliest = choices[0]
        self._plain = {choice.unit: choice.count(batch, size) for choice in choices}
        labels = {choice.unit: choice.counted(batch) for choice in choices if by_class and choice.is_over_labels}
        self._classes = {unit: each.unique(return_counts=True) for unit, each in labels.items() if each is not None}

    def under(self, weighting: Weighting) -> float:
        if weighting.counts_by_class and weighting.unit in self._classes:
            return weighting.count_classes(*self._classes[weighting.unit])
        return self._plain.get(weighting.unit, self._size)
