"""Batches that are not a table of their examples: flattened, paired, or with all images' patches in one dimension.

Only the collator knows what belongs to which example, so a probe collates a few again instead of slicing.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from anychip.batching.steps import Collate, Example, shallow_copies
from anychip.batching.tensors import Batch, example_count, is_table

REMEMBERED_EXAMPLES = 3
_ATTRIBUTE = "_anychip_examples"


class _DictWithAttributes(dict[str, object]):
    pass


@dataclass(frozen=True)
class RememberingCollator:
    """Attaches its first examples to a batch that is not a table of them."""

    collate: Collate
    #: How many, or `None` for all.
    most: int | None = REMEMBERED_EXAMPLES

    def __call__(self, examples: list[Example]) -> Batch:
        if not isinstance(examples, list):
            return self.collate(examples)
        size, kept = len(examples), shallow_copies(examples[: self.most])
        batch = self.collate(examples)
        # A probe can do with a window of a flattened batch, which costs less.
        is_wanted = self.most is None or example_count(batch) >= size
        if is_wanted and isinstance(batch, Mapping) and not is_table(batch, size):
            batch = _DictWithAttributes(batch) if type(batch) is dict else batch
            getattr(batch, "__dict__", {})[_ATTRIBUTE] = kept
        return batch


def remembered_examples(batch: Batch) -> list[Example]:
    return list(getattr(batch, "__dict__", {}).get(_ATTRIBUTE, ()))
