"""Makes from a real batch a small one, whose two halves tell the possible weightings apart."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch.nn.utils.rnn import pad_sequence

from anychip.batching.regrouped import REMEMBERED_EXAMPLES, remembered_examples
from anychip.batching.steps import Collate
from anychip.batching.tensors import IGNORED, Batch, Columns, example_count, take_examples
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
        sample = Sample(collate(examples), (collate(examples[:1]), collate(examples[1:])))
    return groups.world.broadcast_object(sample)


def pooled(batches: Sequence[Batch]) -> Batch | None:
    """Join the first batches into one, since a single micro-batch may hold too few examples."""
    pool, *others = list(batches) or [None]
    for batch in others:
        if not isinstance(pool, Mapping) or example_count(pool) >= _MOST_EXAMPLES:
            break
        if pool.keys() == batch.keys() and all(_can_join(pool[name], batch[name]) for name in pool):
            pool = {name: _join(name, pool[name], batch[name]) for name in pool}
    return pool


def _can_join(first: object, second: object) -> bool:
    if not isinstance(first, torch.Tensor) or not isinstance(second, torch.Tensor):
        return False
    return first.ndim == second.ndim > 0 and first.shape[2:] == second.shape[2:]


def _join(name: str, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    if first.shape[1:] == second.shape[1:]:
        return torch.cat([first, second])
    return pad_sequence([*first, *second], batch_first=True, padding_value=IGNORED if "labels" in name else 0)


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
    versions = [short, few] if (short := _shortened(few)) else [few]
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
