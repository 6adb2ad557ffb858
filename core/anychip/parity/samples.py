"""Makes from a real batch a small one whose two pieces tell the possible weightings apart."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from anychip.batching import row_count
from anychip.parity.weighting import IGNORED

_MOST_ROWS = 5
_MOST_TOKENS = 32

Batch = dict[str, Any]


@dataclass(frozen=True)
class Sample:
    whole: Batch
    pieces: tuple[Batch, Batch]


def samples(batch: Any, column: str | None, stock_loss: bool) -> Iterator[Sample]:
    """Samples to try in turn, each closer to the real batch than the one before."""
    if not isinstance(batch, Mapping):
        return
    rows = row_count(batch)
    chosen = _varied_rows(batch, column, rows)
    cut = len(chosen) // 2
    few = _take(batch, chosen, rows)
    versions = [short, few] if (short := _shortened(few)) else [few]
    if column and _may_ignore_labels(batch, column, stock_loss):
        label = batch[column][batch[column] != IGNORED][0]
        versions = [_unevenly_labelled(version, column, label, cut) for version in versions] + [few]
    for whole in versions:
        halves = (range(cut), range(cut, len(chosen)))
        first, second = (_take(whole, list(half), len(chosen)) for half in halves)
        yield Sample(whole, (first, second))


def _varied_rows(batch: Mapping[str, Any], column: str | None, rows: int) -> list[int]:
    """Rows of different classes come first: with one class, class weights would go unnoticed."""
    order = list(range(rows))
    if column and batch[column].shape == (rows,):
        labels = batch[column].tolist()
        order.sort(key=lambda row: (labels[row] == IGNORED, labels.index(labels[row]) != row))
    return (order * 2)[: min(max(rows, 2), _MOST_ROWS)]


def _take(batch: Mapping[str, Any], chosen: list[int], rows: int) -> Batch:
    def take(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.ndim and len(value) == rows:
            return value[chosen]
        if isinstance(value, list) and len(value) == rows:
            return [value[row] for row in chosen]
        return _take(value, chosen, rows) if isinstance(value, Mapping) else value

    return {name: take(value) for name, value in batch.items()}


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


def _may_ignore_labels(batch: Mapping[str, Any], column: str, stock_loss: bool) -> bool:
    """A loss that does not know -100 would index with it, which on some devices ends the process."""
    labels, ids = batch[column], batch.get("input_ids")
    predicts_input = isinstance(ids, torch.Tensor) and torch.equal(ids, labels)
    ignored = labels.eq(IGNORED)
    return labels.ndim == 2 and not ignored.all() and (stock_loss or predicts_input or bool(ignored.any()))


def _unevenly_labelled(batch: Batch, column: str, label: torch.Tensor, cut: int) -> Batch:
    """The first piece's rows get two labels and the second's more, so each way to count gives other shares."""
    labels = batch[column].clone()
    unused = labels == IGNORED
    if isinstance(mask := batch.get("attention_mask"), torch.Tensor) and mask.shape == labels.shape:
        unused &= mask != 0
    labels[:, :8][unused[:, :8]] = label
    labels[:cut, 2:] = IGNORED
    return {**batch, column: labels}
