"""Makes from a real batch a small one, whose two halves tell the possible weightings apart."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from anychip.batching.regrouped import REMEMBERED_EXAMPLES, remembered_examples
from anychip.batching.steps import Collate
from anychip.batching.tensors import IGNORED, Batch, Columns, example_count, named_columns, take_examples, with_columns
from anychip.batching.widths import Filling, widest, widths_of
from anychip.checks.weighting import Weighting
from anychip.contracts import Groups
from anychip.randomness import restoring_rng

_MOST_EXAMPLES = 5
_MOST_TOKENS = 32


@dataclass(frozen=True)
class Sample:
    full: Columns
    halves: tuple[Columns, Columns]
    #: The halves are one example with different labels, which tells nothing of how examples affect each other.
    is_one_example: bool = False
    #: The collator made each part, and only it knows which rows belong together.
    is_collated: bool = False

    def counts(self, weighting: Weighting) -> list[float]:
        return [weighting.count(half, example_count(half)) for half in self.halves]

    def split_after_one(self) -> "Sample | None":
        """The same examples with only the first in the first half, unless that is how they are split already."""
        if self.is_collated or example_count(self.halves[0]) == 1:
            return None
        rest = list(range(1, example_count(self.full)))
        return Sample(self.full, (take_examples(self.full, [0]), take_examples(self.full, rest)))

    def __str__(self) -> str:
        ids = self.full.get("input_ids")
        tokens = f" of up to {ids.shape[-1]} tokens" if isinstance(ids, torch.Tensor) else ""
        return f"{REMEMBERED_EXAMPLES if self.is_collated else example_count(self.full)} examples{tokens}"


@dataclass(frozen=True, kw_only=True)
class LabelRules:
    """What may safely be written into a sample's labels. On some devices, a label out of range ends the process."""

    #: The model is transformers' own, where -100 means "ignore".
    knows_ignored: bool = False
    classes: int = 0
    #: The loss is the user's, and may count labels in its own way.
    custom_loss: bool = False


def collated_again(batches: Sequence[Batch], collate: Collate | None, groups: Groups) -> Sample | None:
    """Collate a sample, if the collator makes several rows of an example. All ranks call this together."""
    own = [example for batch in batches for example in remembered_examples(batch)][:REMEMBERED_EXAMPLES]
    examples = [example for theirs in groups.data.all_gather_object(own) for example in theirs]
    if collate is None or not examples:
        return None
    examples = (examples * REMEMBERED_EXAMPLES)[:REMEMBERED_EXAMPLES]
    with restoring_rng():
        sample = Sample(collate(examples), (collate(examples[:1]), collate(examples[1:])), is_collated=True)
    return groups.world.broadcast_object(sample)


def pooled(batches: Sequence[Batch], padding_id: int = 0) -> Batch | None:
    """Join the first batches into one, since a single micro-batch may hold too few examples."""
    pool, *others = list(batches) or [None]
    for batch in others:
        if not isinstance(pool, Mapping) or example_count(pool) >= _MOST_EXAMPLES:
            break
        pool = _joined(pool, batch, padding_id) or pool
    return pool


def _joined(first: Columns, second: Columns, padding_id: int) -> Columns | None:
    if named_columns(first).keys() != named_columns(second).keys():
        return None
    widths = widest(map(widths_of, (first, second)))
    first, second = (Filling(padding_id).widen(batch, widths) for batch in (first, second))
    joined: dict[str, object] = {}
    others = named_columns(second)
    for name, ours in named_columns(first).items():
        theirs = others[name]
        if isinstance(ours, torch.Tensor) and ours.ndim and ours.shape[1:] == theirs.shape[1:]:
            joined[name] = torch.cat([ours, theirs])
        elif isinstance(ours, list) and len(ours) == example_count(first):
            joined[name] = [*ours, *theirs]
        elif isinstance(ours, bool | str | None) and ours == theirs:
            joined[name] = ours
        else:
            return None
    return with_columns(first, joined)


def telling_apart(
    batches: Sequence[Columns], weighting: Weighting, rival: Weighting, padding_id: int
) -> Iterator[Sample]:
    """Samples of real examples from two batches, whose halves the two weightings would weight differently."""

    def share(example: Columns) -> float:
        ours, theirs = (each.count(example, example_count(example)) for each in (weighting, rival))
        return theirs / (ours + theirs) if ours + theirs else 0.5

    singles = [[take_examples(batch, [index]) for index in range(example_count(batch))] for batch in batches]
    # The examples of a collator that pairs them have a loss only as a batch.
    for low, high in [(min(singles[0], key=share), max(singles[1], key=share)), batches]:
        if (both := _joined(low, high, padding_id)) is None:
            yield Sample(low, (low, high))  # It fits nothing, so the run warns.
            continue
        ours, theirs = list(range(example_count(low))), list(range(example_count(low), example_count(both)))
        # An example with nothing to count may have no loss, unless it has company.
        for halves in [(ours, theirs), (ours + theirs, ours + theirs * 2)][: 2 if len(ours) == 1 else 1]:
            first, second = (take_examples(both, half) for half in halves)
            if not math.isclose(share(first), share(second)):
                yield Sample(take_examples(both, halves[0] + halves[1]), (first, second))


def samples(batch: Batch, column: str | None = None, rules: LabelRules = LabelRules()) -> Iterator[Sample]:
    """Samples to try in turn: each closer to the real batch than the one before, and then smaller ones.

    The labels in `column` are rewritten, as far as the rules allow, so that the halves count differently.
    """
    if not isinstance(batch, Mapping):
        return
    chosen = _varied_examples(batch, column)
    yield from _samples_of(batch, chosen, column, rules)
    if len(chosen) > 2:
        yield from _samples_of(batch, chosen[:2], column, rules)
    if column and _may_ignore_labels(batch, column, rules):
        one = take_examples(batch, chosen[:1])
        full = _unevenly_labelled(_shortened(one) or one, column, batch[column], 0)
        early = torch.arange(full[column].shape[1]) < 2
        first, second = ({**full, column: full[column].masked_fill(mask, IGNORED)} for mask in (~early, early))
        yield Sample(full, (first, second), is_one_example=True)


def _samples_of(batch: Columns, chosen: list[int], column: str | None, rules: LabelRules) -> Iterator[Sample]:
    few, middle = take_examples(batch, chosen), len(chosen) // 2
    versions = [_unevenly_masked(short), few] if (short := _shortened(few)) else [few]
    if column and _may_ignore_labels(batch, column, rules):
        versions = [_unevenly_labelled(version, column, batch[column], middle) for version in versions] + [few]
    elif column and few[column].ndim == 1 and rules.classes > 1:
        # Each half has classes that the other lacks, or class weights would go unnoticed.
        labels = torch.tensor([0] * middle + [1 + n % (rules.classes - 1) for n in range(len(chosen) - middle)])
        labels = torch.where(few[column] == IGNORED, IGNORED, labels).to(few[column].dtype)
        versions = [{**version, column: labels} for version in versions]
    indices = list(range(len(chosen)))
    for full in versions:
        yield Sample(full, (take_examples(full, indices[:middle]), take_examples(full, indices[middle:])))


def _varied_examples(batch: Columns, column: str | None) -> list[int]:
    """Choose examples of different classes first: with one class, class weights would go unnoticed."""
    size = example_count(batch)
    order = list(range(size))
    if column and batch[column].shape == (size,):
        labels = batch[column].tolist()
        order.sort(key=lambda index: (labels[index] == IGNORED, labels.index(labels[index]) != index))
    return (order * 2)[: min(max(size, 2), _MOST_EXAMPLES)]


def _shortened(batch: Columns) -> Columns | None:
    """Take a window of a batch of plain text. Gives `None` if other columns might point at positions outside it."""
    ids = batch.get("input_ids")
    if not isinstance(ids, torch.Tensor) or ids.ndim != 2 or ids.shape[1] <= _MOST_TOKENS:
        return None
    along = [name for name, value in batch.items() if isinstance(value, torch.Tensor) and value.shape == ids.shape]
    if batch.keys() - {*along, "labels", "decoder_input_ids", "decoder_attention_mask"}:
        return None
    # Left padding ends where every example has a token.
    start = int(batch["attention_mask"].ne(0).all(0).int().argmax()) if "attention_mask" in along else 0
    return {**batch, **{name: batch[name][:, start : start + _MOST_TOKENS].contiguous() for name in along}}


def _unevenly_masked(batch: Columns) -> Columns:
    """Mask the end of the first example in a window that all fill, so that tokens count otherwise than examples."""
    if not isinstance(mask := batch.get("attention_mask"), torch.Tensor) or mask.ndim != 2 or not mask.all():
        return batch
    mask = mask.clone()
    mask[0, mask.shape[1] // 2 :] = 0
    return {**batch, "attention_mask": mask}


def _may_ignore_labels(batch: Columns, column: str, rules: LabelRules) -> bool:
    labels, ids = batch[column], batch.get("input_ids")
    predicts_input = isinstance(ids, torch.Tensor) and torch.equal(ids, labels)
    ignored = labels.eq(IGNORED)
    return labels.ndim == 2 and not ignored.all() and (rules.knows_ignored or predicts_input or bool(ignored.any()))


def _unevenly_labelled(batch: Columns, column: str, real_labels: torch.Tensor, middle: int) -> Columns:
    """Give two labels to each example before `middle` and more to the rest, so that each way to count differs."""
    labels = batch[column].clone()
    unused = labels == IGNORED
    if isinstance(mask := batch.get("attention_mask"), torch.Tensor) and mask.shape == labels.shape:
        unused &= mask != 0
    labels[:, :8][unused[:, :8]] = real_labels[real_labels != IGNORED][0]
    labels[:middle, 2:] = IGNORED
    return {**batch, column: labels}
