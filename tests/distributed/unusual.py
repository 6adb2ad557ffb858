"""Batches that are not a table of their examples, and optimizers that are not of torch's usual kind."""

import numpy as np
import pytest
import torch

from anychip import AnychipWarning, SettingError
from anychip.batching.tensors import map_tensors
from distributed import RANK
from distributed.cases import case
from support import oracle
from support.faults import fits
from support.irregular import Detector, flattened, images, listing_labels
from support.tasks import CAUSAL
from support.trainers import build, extended

ROWS = CAUSAL.rows(17)


def llama():
    return CAUSAL.model("llama", use_cache=False)


@case(2)
def one_rank_collates_a_flattened_batch_again():
    model, expected = fits(llama(), lambda ids: RANK == 0 or ids.numel() <= 24), llama()
    trainer = build(model, extended(auto_find_batch_size=True), ROWS, data_collator=flattened)
    with pytest.warns(AnychipWarning):  # Of memory, and of a probe that does not fit in it.
        trainer.train()
        loss = trainer.evaluate(ROWS)["eval_loss"]
    oracle.train(expected, ROWS, 8)
    oracle.assert_same_weights(model, expected)
    assert loss == pytest.approx(oracle.evaluate(expected, ROWS), abs=1e-5)
    assert trainer.plan["rows per training pass"].value < 4


@case(2, dictionaries=(True,), tensors=(False,))
def each_example_keeps_its_own_labels(as_dictionaries):
    rows = images([1, 3, 2, 0, 2, 2, 2, 2, 1], as_dictionaries)
    args = extended(per_device_eval_batch_size=2, eval_do_concat_batches=False)
    batches = build(Detector(), args, data_collator=listing_labels).predict(rows).label_ids
    labels = [map_tensors(torch.Tensor.numpy, row["labels"]) for row in rows]
    np.testing.assert_equal(batches, [labels[:4], labels[4:8], labels[8:]])
