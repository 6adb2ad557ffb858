"""Batches in which one row of data became several, such as a chosen and a rejected answer.

Only the collator knows which belong together, so a trial of the loss collates again instead of cutting the batch.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from anychip.batching import row_count
from anychip.checks.samples import Collated

_ROWS = "_anychip_rows"
_MOST_ROWS = 3


class _Batch(dict[str, Any]):
    """A dictionary that can have an attribute."""


@dataclass(frozen=True)
class RememberingCollator:
    collate: Callable[[Any], Any]

    def __call__(self, rows: Any) -> Any:
        batch = self.collate(rows)
        if isinstance(rows, list) and isinstance(batch, Mapping) and row_count(batch) > len(rows):
            batch = _Batch(batch) if type(batch) is dict else batch
            getattr(batch, "__dict__", {})[_ROWS] = rows[:_MOST_ROWS]
        return batch


def remembered_rows(batches: Sequence[Any]) -> list[Any]:
    return [row for batch in batches for row in getattr(batch, "__dict__", {}).get(_ROWS, ())][:_MOST_ROWS]


def collated_again(rows: list[Any], collate: Callable[[Any], Any]) -> Collated:
    rows = (rows * _MOST_ROWS)[:_MOST_ROWS]
    return Collated(collate(rows), (collate(rows[:1]), collate(rows[1:])))
