"""Speed-ups in several processes, whose batches differ in length."""

import platform

import psutil
import pytest
import torch

from distributed import FULL, ZERO, each
from distributed.cases import case
from support import oracle
from support.tasks import COMPLETE
from support.trainers import build, extended, logged


@case(2, **each({"data": {}, "zero": ZERO}))
def speedups_match_the_oracle(layout):
    rows, model, expected = COMPLETE.rows(17, longest=40), COMPLETE.model("gpt2"), COMPLETE.model("gpt2")
    trainer = build(model, extended(**layout, speedups=True, gradient_accumulation_steps=2), rows)
    trainer.train()
    assert logged(trainer) == pytest.approx(oracle.train(expected, rows, 16), abs=1e-5)
    oracle.assert_same_weights(model, expected)
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(oracle.evaluate(expected, rows), abs=1e-5)
    assert {trainer.plan[f"speed-up {name}"].value for name in ("packing", "labelled_head")} == {"used"}


@case(2)
def full_sharding_returns_freed_tensors_to_the_system():
    if platform.libc_ver()[0] != "glibc":
        return
    trainer = build(COMPLETE.model("gpt2"), extended(**FULL, speedups=True), COMPLETE.rows(8))
    trainer.train()
    # In the heap, those that stay would hold on to the memory between them.
    tensors = [torch.ones(2**18) for _ in range(200)]
    before = psutil.Process().memory_info().rss
    del tensors[::2]
    assert before - psutil.Process().memory_info().rss > 50 * 2**20
