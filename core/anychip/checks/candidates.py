"""The weightings that a batch's columns suggest, among which a probe then chooses."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch

from anychip.batching.tensors import IGNORED, Batch, tensor_columns
from anychip.checks.weighting import OVER_VALUES, Unit, Weighting, class_counts, class_labels, entry_counts

#: A row that starts or ends with this many equal values is taken to be padded.
_SHORTEST_PADDING = 3


def candidates(batch: Batch, label_names: Sequence[str], custom_loss: bool) -> list[Weighting]:
    """The weightings that a batch allows, the likeliest first."""
    column, labels = next(iter(class_labels(batch, label_names).items()), (None, None))
    units: list[Unit] = [] if labels is None else ["labels", "next tokens"] if labels.ndim > 1 else ["labels"]
    units.append("rows")
    if isinstance(batch, Mapping) and isinstance(batch.get("attention_mask"), torch.Tensor):
        units += ["tokens", "later tokens"]
    usual = [Weighting(unit, column) for unit in (*units, "sum")]
    entries = [Weighting("entries", name) for name in entry_counts(batch)]
    others = _by_other_columns(batch, label_names, custom_loss)
    return [*usual, *entries, *(each for each in others if each != Weighting("present", column))]


def _by_other_columns(batch: Batch, label_names: Sequence[str], custom_loss: bool) -> Iterator[Weighting]:
    for name, values in _telling_columns(batch).items():
        is_target = name in label_names or values.ndim == 1 or re.search("label|target|weight", name)
        units: tuple[Unit, ...] = ()
        if _is_mask(name, values):
            units = ("positive",)
        elif values.is_floating_point():
            is_read = is_target or (custom_loss and values.ndim == 2)
            units = ("present", "total", "non-negative", "non-zero") if is_read else ()
        elif not name.endswith("input_ids"):
            may_be_lengths = values.ndim == 1 and name not in label_names
            units = ("present", "non-negative", "positive")
            units += ("total",) if may_be_lengths else ()
        yield from (Weighting(unit, name) for unit in units)


def _telling_columns(batch: Batch) -> dict[str, torch.Tensor]:
    """The columns that may tell something about a count, which the usual attention mask has not told already."""
    columns = tensor_columns(batch)
    told = ("attention_mask", "input_ids") if "attention_mask" in columns else ()
    return {
        name: values
        for name, values in columns.items()
        if name not in told and not name.endswith(("position_ids", "token_type_ids")) and not values.is_complex()
    }


def _is_mask(name: str, values: torch.Tensor) -> bool:
    return values.dtype is torch.bool or name.endswith("mask")


def _sequences(batch: Batch) -> dict[str, torch.Tensor]:
    """The columns that have a row of ids for each example."""
    return {
        name: values
        for name, values in _telling_columns(batch).items()
        if values.ndim == 2 and not values.is_floating_point() and not _is_mask(name, values)
    }


def _paddings_in(batch: Batch) -> list[tuple[str, int]]:
    """Each column of ids that looks padded with another value than -100, with that value."""
    found = []
    for name, values in _sequences(batch).items():
        if values.shape[1] > _SHORTEST_PADDING:
            ends = torch.cat([values[:, :_SHORTEST_PADDING], values[:, -_SHORTEST_PADDING:]])
            repeated = ends[ends.eq(ends[:, :1]).all(1) & ends[:, 0].ne(IGNORED), 0]
            found += [(name, int(repeated.mode().values))] if len(repeated) else []
    return found


def likely_paddings(batches: Iterable[Batch], padding_id: int) -> list[tuple[str, int]]:
    """Those that the batches show, and the pad token, which micro-batches of one example never show."""
    found = []
    for batch in batches:
        found += _paddings_in(batch)
        found += [(name, padding_id) for name in _sequences(batch) if name.endswith("input_ids")]
    return list(dict.fromkeys(found))


def without_padding(paddings: Iterable[tuple[str, int]]) -> list[Weighting]:
    """The weightings of a loss that masks such padding by its value."""
    return [Weighting(unit, name, ignored=value) for name, value in paddings for unit in OVER_VALUES]


def may_count_by_class(batch: Batch, label_names: Sequence[str], custom_loss: bool) -> bool:
    """Of transformers' own losses, those with a label for each pixel ignore a class of their own."""
    return custom_loss or any(labels.ndim > 2 for labels in class_labels(batch, label_names).values())


class CountsByUnit:
    """What a batch would count for under each weighting, for when that is found only after the batch is gone."""

    def __init__(self, batch: Batch, size: int, label_names: Sequence[str], *, custom_loss: bool) -> None:
        self._size, choices = size, candidates(batch, label_names, custom_loss)
        self.likeliest = choices[0]
        self._plain = {(choice.unit, choice.column): choice.count(batch, size) for choice in choices}
        by_class = may_count_by_class(batch, label_names, custom_loss)
        choices = [choice for choice in choices if by_class and choice.is_over_labels]
        choices += without_padding((name, IGNORED) for name in _sequences(batch) if custom_loss)
        counted = {(choice.unit, choice.column): choice.counted(batch) for choice in choices}
        self._classes = {key: class_counts(each) for key, each in counted.items() if each is not None}

    def under(self, weighting: Weighting) -> float:
        key = (weighting.unit, weighting.column)
        if weighting.counts_by_class and key in self._classes:
            return weighting.count_classes(self._classes[key])
        return self._plain.get(key, self._size)
