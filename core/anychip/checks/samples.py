"""Makes from a real batch a small one whose two pieces tell the possible weightings apart."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from anychip.batching import row_count, take_rows
from anychip.checks.weighting import IGNORED

_MOST_ROWS = 5
_MOST_TOKENS = 32

Batch = dict[str, Any]


@dataclass(frozen=True)
class Sample:
    whole: Batch
    pieces: tuple[Batch, Batch]
    #: The pieces are the same row with different labels, which tells nothing of how rows affect each other.
    one_row: bool = False


class Collated(dict[str, Any]):
    """A batch that comes with its two pieces, since it cannot be cut by rows."""

    def __init__(self, whole: Batch, pieces: tuple[Batch, Batch]) -> None:
        super().__init__(whole)
        self.sample = Sample(whole, pieces)


@dataclass(frozen=True)
class LabelRules:
    """What may safely be written into a sample's labels. On some devices, a label that a loss cannot index with
    ends the process.
    """

    #: The model is transformers' own, where -100 means "ignore".
    knows_ignored: bool = False
    classes: int = 0
    #: The loss is the user's, and may count labels in its own way.
    custom_loss: bool = False


def pooled(batches: Sequence[Any]) -> Any:
    """The first rows of several batches as one, since a single piece may hold too few. `None` for no batches."""
    pool, *others = list(batches) or [None]
    for batch in others:
        if not isinstance(pool, Mapping) or row_count(pool) >= _MOST_ROWS:
            break
        if pool.keys() == batch.keys() and all(_can_join(pool[name], batch[name]) for name in pool):
            pool = {name: _join(name, pool[name], batch[name]) for name in pool}
    return pool


def _can_join(first: Any, second: Any) -> bool:
    tensors = isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor)
    return tensors and first.ndim == second.ndim > 0 and first.shape[2:] == second.shape[2:]


def _join(name: str, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    if first.shape[1:] == second.shape[1:]:
        return torch.cat([first, second])
    return pad_sequence([*first, *second], batch_first=True, padding_value=IGNORED if "labels" in name else 0)


def samples(batch: Any, column: str | None, rules: LabelRules) -> Iterator[Sample]:
    """Samples to try in turn: each closer to the real batch than the one before, and then smaller ones."""
    if isinstance(batch, Collated):
        yield batch.sample
    if isinstance(batch, Collated) or not isinstance(batch, Mapping):
        return
    rows = row_count(batch)
    chosen = _varied_rows(batch, column, rows)
    yield from _samples_of(batch, chosen, column, rules)
    if len(chosen) > 2:
        yield from _samples_of(batch, chosen[:2], column, rules)
    if column and _may_ignore_labels(batch, column, rules.knows_ignored):
        row = take_rows(batch, chosen[:1], rows)
        whole = _unevenly_labelled(_shortened(row) or row, column, batch[column][batch[column] != IGNORED][0], 0)
        early = torch.arange(whole[column].shape[1]) < 2
        first, second = ({**whole, column: whole[column].masked_fill(mask, IGNORED)} for mask in (~early, early))
        yield Sample(whole, (first, second), one_row=True)


def _samples_of(batch: Mapping[str, Any], chosen: list[int], column: str | None, rules: LabelRules) -> Iterator[Sample]:
    rows = row_count(batch)
    cut = len(chosen) // 2
    few = take_rows(batch, chosen, rows)
    versions = [short, few] if (short := _shortened(few)) else [few]
    if column and _may_ignore_labels(batch, column, rules.knows_ignored):
        label = batch[column][batch[column] != IGNORED][0]
        versions = [_unevenly_labelled(version, column, label, cut) for version in versions] + [few]
    elif column and few[column].ndim == 1 and rules.classes > 1:
        # Each piece has classes that the other lacks, or class weights would go unnoticed.
        labels = torch.tensor([0] * cut + [1 + row % (rules.classes - 1) for row in range(len(chosen) - cut)])
        labels = torch.where(few[column] == IGNORED, IGNORED, labels).to(few[column].dtype)
        versions = [{**version, column: labels} for version in versions]
    for whole in versions:
        halves = (range(cut), range(cut, len(chosen)))
        first, second = (take_rows(whole, list(half), len(chosen)) for half in halves)
        yield Sample(whole, (first, second))


def _varied_rows(batch: Mapping[str, Any], column: str | None, rows: int) -> list[int]:
    """Rows of different classes come first: with one class, class weights would go unnoticed."""
    order = list(range(rows))
    if column and batch[column].shape == (rows,):
        labels = batch[column].tolist()
        order.sort(key=lambda row: (labels[row] == IGNORED, labels.index(labels[row]) != row))
    return (order * 2)[: min(max(rows, 2), _MOST_ROWS)]


def _shortened(batch: Batch) -> Batch | None:
    """A window of a batch of plain text. Other columns might point at positions outside it."""
    ids = batch.get("input_ids")
    if not isinstance(ids, torch.Tensor) or ids.ndim != 2 or ids.shape[1] <= _MOST_TOKENS:
        return None
    along = [name for name, value in batch.items() if isinstance(value, torch.Tensor) and value.shape == ids.shape]
    if batch.keys() - {*along, "labels", "decoder_input_ids", "decoder_attention_mask"}:
        return None
    # Left padding ends where every row has a token.
    start = int(batch["attention_mask"].ne(0).all(0).int().argmax()) if "attention_mask" in along else 0
    return {**batch, **{name: batch[name][:, start : start + _MOST_TOKENS].contiguous() for name in along}}


def _may_ignore_labels(batch: Mapping[str, Any], column: str, known: bool) -> bool:
    labels, ids = batch[column], batch.get("input_ids")
    predicts_input = isinstance(ids, torch.Tensor) and torch.equal(ids, labels)
    ignored = labels.eq(IGNORED)
    return labels.ndim == 2 and not ignored.all() and (known or predicts_input or bool(ignored.any()))


def _unevenly_labelled(batch: Batch, column: str, label: torch.Tensor, cut: int) -> Batch:
    """The first piece's rows get two labels and the second's more, so each way to count gives other shares."""
    labels = batch[column].clone()
    unused = labels == IGNORED
    if isinstance(mask := batch.get("attention_mask"), torch.Tensor) and mask.shape == labels.shape:
        unused &= mask != 0
    labels[:, :8][unused[:, :8]] = label
    labels[:cut, 2:] = IGNORED
    return {**batch, column: labels}
