"""Batches that are not a table of their examples."""

import numpy as np
import pytest
import torch

from anychip.batching.tensors import map_tensors
from support import oracle
from support.faults import fits
from support.irregular import Captioner, Detector, add_patches, flattened, images, listing_labels, paired, with_patches
from support.tasks import CAUSAL, Stream, collate
from support.trainers import build, extended, logged, plain

FINDING = {"auto_find_batch_size": True, "per_device_train_batch_size": 8, "per_device_eval_batch_size": 8}
ROWS = CAUSAL.rows(19)


def llama():
    return CAUSAL.model("llama", use_cache=False)


@pytest.mark.parametrize(("kind", "workers"), [(list, 1), (Stream, 0), (Stream, 1)])
def test_a_flattened_batch_that_runs_out_of_memory_is_collated_again(kind, workers):
    model, expected = fits(llama(), lambda ids: ids.numel() <= 30), llama()
    args = plain(**FINDING, max_steps=3, dataloader_num_workers=workers)
    trainer = build(model, args, kind(ROWS), data_collator=flattened)
    trainer.train()
    assert logged(trainer) == pytest.approx(oracle.train(expected, ROWS, 8, shuffle=kind is list), abs=1e-5)
    oracle.assert_same_weights(model, expected)
    assert trainer.evaluate(kind(ROWS))["eval_loss"] == pytest.approx(oracle.evaluate(expected, ROWS), abs=1e-5)
    assert trainer.plan["rows per training pass"].value < 8 > trainer.plan["rows per evaluation pass"].value


@pytest.mark.parametrize("kind", [list, Stream])
@pytest.mark.parametrize(
    ("make_model", "rows", "collator", "most"),
    [(llama, ROWS, paired, 6), (lambda: Captioner(llama()), add_patches(ROWS), with_patches, 3)],
    ids=["paired", "patches"],
)
def test_other_batches_that_cannot_be_sliced_are_too(make_model, rows, collator, most, kind):
    model, expected = fits(make_model(), lambda ids: len(ids) <= most), make_model()
    trainer = build(model, extended(**FINDING, max_steps=1), kind(rows[:8]), data_collator=collator)
    assert trainer.train().metrics["split_steps"] == 1
    expected(**collator([dict(row) for row in rows[:8]])).loss.backward()
    torch.optim.SGD(expected.parameters(), oracle.LEARNING_RATE).step()
    oracle.assert_same_weights(model, expected)
    loss = expected(**collator([dict(row) for row in rows])).loss.item()
    assert trainer.evaluate(kind(rows))["eval_loss"] == pytest.approx(loss, abs=1e-5)


def test_a_ready_made_batch_that_cannot_be_sliced_says_what_to_do():
    trainer = build(fits(llama(), lambda ids: len(ids) <= 2), plain(**FINDING), ROWS)
    trainer.get_train_dataloader = lambda: [{**collate(ROWS), "patches": torch.ones(5)}]
    with pytest.raises(torch.OutOfMemoryError, match=r"not at hand.*Lower per_device_train_batch_size"):
        trainer.train()


@pytest.mark.parametrize("as_dictionaries", [True, False])
@pytest.mark.parametrize("batch_size", [1, 2, 3])
def test_labels_with_an_item_for_each_example_stay_apart(batch_size, as_dictionaries):
    rows = images([2, 2, 1, 1, 3, 0], as_dictionaries)
    trainer = build(Detector(), plain(per_device_eval_batch_size=batch_size), data_collator=listing_labels)
    output = trainer.predict(rows)
    np.testing.assert_equal(output.label_ids, [map_tensors(torch.Tensor.numpy, row["labels"]) for row in rows])
    # The model's list has two layers, even where a batch has two examples.
    logits, layers = output.predictions
    np.testing.assert_allclose(layers, [logits + 1, logits + 2])


def test_labels_with_an_item_for_each_task_are_joined_by_task():
    def two_tasks(rows):
        pixels = listing_labels(rows)["pixels"]
        return {"pixels": pixels, "labels": [pixels[:, 0], -pixels[:, 0]]}

    trainer = build(Detector(), plain(per_device_eval_batch_size=2), data_collator=two_tasks)
    np.testing.assert_equal(trainer.predict(images([1] * 4)).label_ids, [[0, 1, 2, 3], [0, -1, -2, -3]])
