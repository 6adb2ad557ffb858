"""Padding on one of two ranks. A stand-in for the group gives what the other rank would have sent."""

from types import SimpleNamespace

import pytest
import torch

from anychip.batching.padding import Padding
from anychip.checks.padding_check import shapes_agree


def group(theirs):
    return SimpleNamespace(size=2, all_gather_object=lambda ours: [ours, theirs])


def batch(source, target):
    ids = torch.ones(1, source, dtype=torch.long)
    return {"input_ids": ids, "attention_mask": ids, "labels": torch.ones(1, target, dtype=torch.long)}


@pytest.mark.parametrize(("multiple", "expected"), [(0, [(128, 64), (256, 32)]), (1, [(5, 40), (200, 3)])])
def test_each_pass_takes_the_longest_ranks_buckets_unless_lengths_must_stay(multiple, expected):
    batches = [batch(5, 40), batch(200, 3)]
    paddings = Padding(multiple=multiple, has_decoder=True).shared(batches, group([[100, 4], [6, 7]]))
    padded = [padding.apply(each) for padding, each in zip(paddings, batches, strict=True)]
    assert [(each.batch["input_ids"].shape[1], each.batch["labels"].shape[1]) for each in padded] == expected
    assert padded[0].trim(padded[0].batch)["input_ids"].shape == (1, 5)


def test_tensor_parallel_warns_of_ranks_with_other_shapes():
    placed = SimpleNamespace(mesh=SimpleNamespace(data=group([(1, 5), (1, 5), (1, 3)]), tensor=group(None)))
    assert shapes_agree(placed, [batch(5, 3)], [Padding()])
    with pytest.warns(UserWarning, match="Pad all batches to one length"):
        assert not shapes_agree(placed, [batch(6, 3)], [Padding()])
