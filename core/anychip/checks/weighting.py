"""How the losses of a step's micro-batches combine into the loss of the full step."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from anychip.batching.tensors import IGNORED, Batch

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
    "entries",
]
_OVER_THE_MASK = ("tokens", "later tokens")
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
    "total": "a mean weighted by {}",
    "entries": "a mean over the entries of {}",
}
#: What each value of a column counts for, under the units that any column may have.
_WORTH: dict[Unit, Callable[[torch.Tensor], torch.Tensor]] = {
    "present": lambda values: values.ne(IGNORED) & ~values.isnan(),
    "non-negative": lambda values: values >= 0,
    "positive": lambda values: values > 0,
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

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "Weighting":
        rivals = tuple(map(cls.from_dict, saved.get("rivals", ())))
        return cls(**{**saved, "class_weights": tuple(saved.get("class_weights", ())), "rivals": rivals})

    def judged(self, exact: bool | None) -> "Weighting":
        """This weighting with a final verdict."""
        return replace(self, exact=exact, rivals=())

    def counted(self, batch: Batch) -> torch.Tensor | None:
        """The labels or the mask that the loss is a mean over, if it is not one over examples."""
        column = "attention_mask" if self.unit in _OVER_THE_MASK else self.column
        values = batch.get(column) if isinstance(batch, Mapping) else None
        if self.unit in ("rows", "sum") or not isinstance(values, torch.Tensor):
            return None
        return values[..., 1:] if self.unit in ("next tokens", "later tokens") else values

    def count(self, batch: Batch, size: int) -> float:
        """Count what the loss is a mean over, in a batch of `size` examples."""
        if self.unit == "entries":
            return _entries(batch).get(str(self.column), size)
        if (values := self.counted(batch)) is None:
            return size
        if self.unit in _WORTH:
            mask = batch.get("attention_mask")
            is_along = isinstance(mask, torch.Tensor) and mask.shape == values.shape
            return float(_WORTH[self.unit](values[mask != 0] if is_along else values).sum())
        if self.counts_by_class:
            return self.count_classes(*values.unique(return_counts=True))
        return int(values.ne(0 if self.unit in _OVER_THE_MASK else IGNORED).sum())

    @property
    def is_usual(self) -> bool:
        """Whether it may be chosen as the closest. The others must fit, since chance may bring one of many close."""
        return self.unit not in _WORTH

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
    return bool(labels) and not others and all(bool(values.eq(IGNORED).all()) for values in labels.values())


def candidates(batch: Batch, label_names: Sequence[str]) -> list[Weighting]:
    """The weightings that a batch allows, the likeliest first."""
    column, labels = next(iter(class_labels(batch, label_names).items()), (None, None))
    units: list[Unit] = [] if labels is None else ["labels", "next tokens"] if labels.ndim > 1 else ["labels"]
    units.append("rows")
    if isinstance(batch, Mapping) and isinstance(batch.get("attention_mask"), torch.Tensor):
        units += ["tokens", "later tokens"]
    usual = [Weighting(unit, column) for unit in (*units, "sum")]
    others = (each for each in _by_other_columns(batch, label_names) if each != Weighting("present", column))
    return [*usual, *(Weighting("entries", name) for name in _entries(batch)), *others]


def _by_other_columns(batch: Batch, label_names: Sequence[str]) -> Iterator[Weighting]:
    for name, values in batch.items() if isinstance(batch, Mapping) else ():
        if not isinstance(values, torch.Tensor) or not values.ndim or values.is_complex():
            continue
        is_target = name in label_names or values.ndim == 1 or re.search("label|target|weight", str(name))
        if str(name).endswith(("input_ids", "position_ids", "token_type_ids")) or name == "attention_mask":
            continue
        if values.dtype is torch.bool or str(name).endswith("mask"):
            yield Weighting("positive", name)
        elif not values.is_floating_point():
            yield from (Weighting(unit, name) for unit in ("present", "non-negative", "positive"))
        elif is_target:
            yield from (Weighting(unit, name) for unit in ("present", "total"))


def _entries(batch: Batch) -> Counter[str]:
    """Count what a list with an item for each example holds, such as the boxes of images, as "labels.boxes"."""
    counts: Counter[str] = Counter()
    for name, items in batch.items() if isinstance(batch, Mapping) else ():
        for item in items if isinstance(items, list) else ():
            named = {f"{name}.{key}": each for key, each in item.items()} if isinstance(item, Mapping) else {name: item}
            counts.update({key: len(each) for key, each in named.items() if getattr(each, "ndim", 0)})
    return counts


def may_count_by_class(batch: Batch, label_names: Sequence[str], custom_loss: bool) -> bool:
    """Of transformers' own losses, those with a label for each pixel ignore a class of their own."""
    return custom_loss or any(labels.ndim > 2 for labels in class_labels(batch, label_names).values())


class CountsByUnit:
    """What a batch would count for under each weighting, for when that is found only after the batch is gone."""

    def __init__(self, batch: Batch, size: int, label_names: Sequence[str], *, by_class: bool) -> None:
        self._size, choices = size, candidates(batch, label_names)
        self.likeliest = choices[0]
        self._plain = {(choice.unit, choice.column): choice.count(batch, size) for choice in choices}
        by_class = may_count_by_class(batch, label_names, by_class)
        labels = {choice.unit: choice.counted(batch) for choice in choices if by_class and choice.is_over_labels}
        self._classes = {unit: each.unique(return_counts=True) for unit, each in labels.items() if each is not None}

    def under(self, weighting: Weighting) -> float:
        if weighting.counts_by_class and weighting.unit in self._classes:
            return weighting.count_classes(*self._classes[weighting.unit])
        return self._plain.get((weighting.unit, weighting.column), self._size)
