"""Finds by experiment whether padding leaves a loss as it is."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from anychip.batching import map_tensors, row_count, take_rows
from anychip.batching.padding import Padding
from anychip.checks.detection import Measure, tolerance
from anychip.checks.samples import LabelRules, samples
from anychip.checks.weighting import IGNORED

logger = logging.getLogger(__name__)


def harmless_padding(measure: Measure, batch: Any, wanted: Padding, *, half_precision: bool) -> Padding | None:
    """The part of the wanted padding that does not change what `measure` gives, or `None` if it cannot be tried."""
    for sample in samples(batch, None, LabelRules()):
        rows = row_count(sample.whole)
        plain = _measured(measure, Padding().apply(sample.whole))
        if plain is None or not plain.isfinite().all():
            continue
        # A sample may already have the length of a bucket, which would prove nothing.
        longest = max((value.shape[1] for value in sample.whole.values() if getattr(value, "ndim", 0) == 2), default=1)
        trials = {
            "rows": replace(wanted, rows=rows + 2, multiple=1),
            "lengths": replace(wanted, rows=None, multiple=longest + 5),
        }
        verdicts = {}
        for kind, padding in trials.items():
            padded = _measured(measure, padding.apply(sample.whole))
            verdicts[kind] = (
                padded is not None
                and padded.shape == plain.shape
                and bool((padded - plain).norm() <= tolerance(half_precision) * plain.norm())
            )
        return wanted.only(**verdicts)
    return None


def widths(batches: Sequence[Any]) -> set[int]:
    return {batch["input_ids"].shape[1] for batch in batches if _is_text(batch)}


def row_with_and_without_padding(batches: Sequence[Any], padding: Padding) -> tuple[Any, Any] | None:
    """A batch's shortest row as its collator padded it, on whichever side, and as it would be alone."""
    for batch in filter(_is_text, batches):
        masked = {**batch, "attention_mask": (real := _real_tokens(batch, padding))}
        shortest = int(real.sum(1).argmin())
        places = real[shortest].nonzero()[:, 0].tolist()
        if places and places[-1] - places[0] + 1 < real.shape[1]:
            row = take_rows(batch, [shortest], len(real))
            along = row.keys() & set(padding.sequences(masked)[0])
            return row, {**row, **{name: row[name][:, places[0] : places[-1] + 1] for name in along}}
    return None


def _is_text(batch: Any) -> bool:
    return isinstance(batch, Mapping) and isinstance(ids := batch.get("input_ids"), torch.Tensor) and ids.ndim == 2


def _real_tokens(batch: Mapping[str, Any], padding: Padding) -> torch.Tensor:
    along = {name: value for name, value in batch.items() if getattr(value, "shape", None) == batch["input_ids"].shape}
    if "attention_mask" in along:
        return torch.ne(along["attention_mask"], 0)
    # The token that pads may also begin a row, or end each, or have a label.
    real = torch.ne(along["input_ids"], padding.token) | (along["labels"] != IGNORED if "labels" in along else False)
    real = real.flip(1).cumsum(1).flip(1) > 0
    return real if real[:, -1].any() else torch.ones_like(real)


def reads_padding(measure: Measure, rows: tuple[Any, Any], *, half_precision: bool) -> bool:
    padded, alone = (_measured(measure, map_tensors(torch.clone, row)) for row in rows)
    if padded is None or alone is None:
        return False
    return bool((padded - alone).norm() > tolerance(half_precision) * alone.norm())


def _measured(measure: Measure, padded: Any) -> torch.Tensor | None:
    try:
        return measure(padded).double()
    except Exception:
        logger.debug("The loss could not be computed on a padded sample", exc_info=True)
        return None
