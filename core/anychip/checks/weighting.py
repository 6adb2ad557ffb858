"""How the losses of a step's micro-batches combine into the loss of the full step."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from anychip.batching.tensors import IGNORED, Batch, named_columns

Unit = Literal[
    "labels",
    "next tokens",
    "rows",
    "tokens",
    "later tokens",
    "sum",
    "present",
    "non-negative",
    "total",
    "positive",
    "non-zero",
    "entries",
    "values",
    "later values",
]
_OVER_THE_MASK = ("tokens", "later tokens")
#: The units of a column whose padding is told by its value, the weighting's `ignored`.
OVER_VALUES: tuple[Unit, ...] = ("values", "later values")
_SHIFTED = ("next tokens", "later tokens", "later values")
_MEANINGS = {
    "labels": "a mean over labels",
    "next tokens": "a mean over predicted tokens",
    "rows": "a mean over rows",
    "tokens": "a mean over unpadded tokens",
    "later tokens": "a mean over unpadded tokens after the first",
    "sum": "a sum",
    "present": "a mean over the values of {} that are not ignored",
    "non-negative": "a mean over the values of {} that are not negative",
    "positive": "a mean over the positive values of {}",
    "non-zero": "a mean over the values of {} that are not zero",
    "total": "a mean weighted by {}",
    "values": "a mean over the values of {}",
    "later values": "a mean over the values of {} after the first",
    "entries": "a mean over the entries of {}",
}
#: What each value of a column counts for, under the units that any column may have.
_WORTH: dict[Unit, Callable[[torch.Tensor], torch.Tensor]] = {
    "present": lambda values: values.ne(IGNORED) & ~values.isnan(),
    "non-negative": lambda values: values >= 0,
    "positive": lambda values: values > 0,
    "non-zero": lambda values: values != 0,
    "total": lambda values: values.double().nan_to_num(0, 0, 0).clamp(min=0),
}


@dataclass(frozen=True)
class Weighting:
    """A micro-batch counts by its share of what the loss is a mean over. Those of a summed loss just add up."""

    unit: Unit
    #: The column that holds the labels, or whatever else is counted.
    column: str | None = None
    #: Whether a probe showed that this reproduces the full batch. `None` if no probe could be run.
    exact: bool | None = None
    #: What a label of each class counts for, where they differ, and a label that is ignored beside the usual one.
    class_weights: tuple[float, ...] = ()
    ignored: int = IGNORED
    #: The other weightings that no probe has ruled out, and the examples that the probes had.
    rivals: tuple["Weighting", ...] = ()
    evidence: str = "a few examples"
    #: Of a rival, how far it has differed from the weighting in a step whose examples fitted both all the same.
    tied_at: float = 0.0
    #: The columns and padding values that have been made rivals. `None` if a step's padding is not looked at.
    paddings: tuple[tuple[str, int], ...] | None = None

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "Weighting":
        rivals = tuple(map(cls.from_dict, saved.get("rivals", ())))
        paddings = None if saved.get("paddings") is None else tuple(map(tuple, saved["paddings"]))
        class_weights = tuple(saved.get("class_weights", ()))
        return cls(**{**saved, "class_weights": class_weights, "rivals": rivals, "paddings": paddings})

    def judged(self, exact: bool | None) -> "Weighting":
        """This weighting with a final verdict."""
        return replace(self, exact=exact, rivals=(), paddings=None)

    def counted(self, batch: Batch) -> torch.Tensor | None:
        """The labels or the mask that the loss is a mean over, if it is not one over examples."""
        column = "attention_mask" if self.unit in _OVER_THE_MASK else self.column
        values = named_columns(batch).get(str(column))
        if self.unit in ("rows", "sum") or not isinstance(values, torch.Tensor):
            return None
        return values[..., 1:] if self.unit in _SHIFTED else values

    def count(self, batch: Batch, size: int) -> float:
        """Count what the loss is a mean over, in a batch of `size` examples."""
        if self.unit == "entries":
            return entry_counts(batch).get(str(self.column), size)
        if (values := self.counted(batch)) is None:
            return size
        if self.unit in _WORTH:
            mask = batch.get("attention_mask")
            is_along = isinstance(mask, torch.Tensor) and mask.shape == values.shape
            return float(_WORTH[self.unit](values[mask != 0] if is_along else values).sum())
        if self.counts_by_class:
            return self.count_classes(class_counts(values))
        return int(values.ne(0 if self.unit in _OVER_THE_MASK else IGNORED).sum())

    @property
    def is_usual(self) -> bool:
        """Whether it may be chosen as the closest. The others must fit, since chance may bring one of many close."""
        return self.unit not in (*_WORTH, *OVER_VALUES)

    @property
    def is_over_labels(self) -> bool:
        return self.unit in ("labels", "next tokens")

    @property
    def counts_by_class(self) -> bool:
        return bool(self.class_weights) or self.ignored != IGNORED

    def count_classes(self, counts: Mapping[int, int]) -> float:
        return math.fsum(
            count * (self.class_weights[label] if self.class_weights else 1)
            for label, count in counts.items()
            if label not in (IGNORED, self.ignored)
        )

    def weight(self, count: float, total: float) -> float:
        return 1.0 if self.unit == "sum" else count / total

    def __str__(self) -> str:
        ignoring = f", ignoring {self.ignored}" if self.ignored != IGNORED else ""
        return (
            _MEANINGS[self.unit].format(self.column) + (", by class weights" if self.class_weights else "") + ignoring
        )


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
    return bool(labels) and not others and all(map(_all_ignored, labels.values()))


def _all_ignored(labels: torch.Tensor) -> bool:
    return not labels.numel() or (labels.is_signed() and labels.max().item() == IGNORED == labels.min().item())


def entry_counts(batch: Batch) -> Counter[str]:
    """Count what a list with an item for each example holds, such as the boxes of images, as "labels.boxes"."""
    counts: Counter[str] = Counter()
    for name, items in named_columns(batch).items():
        for item in items if isinstance(items, list) else ():
            named = {f"{name}.{key}": each for key, each in item.items()} if isinstance(item, Mapping) else {name: item}
            counts.update({key: len(each) for key, each in named.items() if _has_entries(each)})
    return counts


def _has_entries(item: object) -> bool:
    return isinstance(item, list | tuple) or getattr(item, "ndim", 0) > 0


def class_counts(labels: torch.Tensor) -> dict[int, int]:
    classes, counts = labels.unique(return_counts=True)
    return dict(zip(classes.tolist(), counts.tolist(), strict=True))
