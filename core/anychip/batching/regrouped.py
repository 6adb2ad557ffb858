"""Batches in which one example became several rows, such as a chosen and a rejected answer.

Only the collator knows which rows belong together, so a probe collates a few examples again instead of slicing.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from anychip.batching.steps import Collate, Example
from anychip.batching.tensors import Batch, example_count

REMEMBERED_EXAMPLES = 3
_ATTRIBUTE = "_anychip_examples"


class _DictWithAttributes(dict[str, object]):
    pass


@dataclass(frozen=True)
class RememberingCollator:
    """Attaches its first examples to a batch that has more rows than examples."""

    collate: Collate

    def __call__(self, examples: list[Example]) -> Batch:
        batch = self.collate(examples)
        if isinstance(examples, list) and isinstance(batch, Mapping) and example_count(batch) > len(examples):
            batch = _DictWithAttributes(batch) if type(batch) is dict else batch
            getattr(batch, "__dict__", {})[_ATTRIBUTE] = examples[:REMEMBERED_EXAMPLES]
        return batch


def remembered_examples(batch: Batch) -> list[Example]:
    return list(getattr(batch, "__dict__", {}).get(_ATTRIBUTE, ()))
