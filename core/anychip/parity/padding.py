"""Finds by experiment whether padding leaves a loss as it is."""

import logging
from dataclasses import replace
from typing import Any

import torch

from anychip.batching import row_count
from anychip.batching.padding import Padded, Padding
from anychip.parity.detection import Measure, tolerance
from anychip.parity.samples import LabelRules, samples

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


def _measured(measure: Measure, padded: Padded) -> torch.Tensor | None:
    try:
        return measure(padded).double()
    except Exception:
        logger.debug("The loss could not be computed on a padded sample", exc_info=True)
        return None
