"""Checks that a later step sets off, on ranks whose micro-batches differ in width and counts."""

import copy
from functools import partial

import pytest

from distributed import FULL, each
from distributed.cases import case
from support import late_losses, oracle
from support.tasks import Stream
from support.trainers import build, extended, logged

_LONGROPE = partial(late_losses.stretching, "longrope")
_CASES = {"counts": (late_losses.masked_mean, {}), "widths": (_LONGROPE, {}), "widths_sharded": (_LONGROPE, FULL)}


@case(2, **each(_CASES))
def later_checks_give_the_oracle(inputs):
    make, layout = inputs
    model, examples = make()
    losses = oracle.train(copy.deepcopy(model), examples, 8, shuffle=False)
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 3}
    trainer = build(model, extended(**layout, **sizes, remove_unused_columns=False), Stream(examples))
    trainer.train()
    assert logged(trainer) == pytest.approx(losses, abs=1e-5)
