"""Trains with speed-ups beside a plain loop."""

import copy

import pytest
import torch
import transformers

import anychip
from support import oracle
from support.tasks import Stream, collate
from support.trainers import build, extended

_EVERY_FAMILY_PACKS = not transformers.__version__.startswith("4.")
needs_transformers_5 = pytest.mark.skipif(
    not _EVERY_FAMILY_PACKS, reason="in transformers 4, encoders and eager attention bypass the attention interface"
)
#: The speed-up that skips the padding of BERT or T5.
PACKING_OR_GROUPS = "packing" if _EVERY_FAMILY_PACKS else "length_groups"


def used(trainer, prefix="speed-up "):
    found = {name.removeprefix(prefix): made for name, made in trainer.plan.items() if name.startswith(prefix)}
    return {name for name, made in found.items() if made.value == "used"} - {"keep_memory", "cheap_dropout"}


def trains_like_a_plain_loop(model, rows, collator=collate, loss_of=None, speedups=True, **settings):
    """Two steps, of which the first is the one that is tried."""

    class Custom(anychip.Trainer):
        def compute_loss(self, model, inputs, **_):
            return loss_of(model, inputs)

    expected, half = copy.deepcopy(model).train(), len(rows) // 2
    optimizer = torch.optim.SGD(expected.parameters(), oracle.LEARNING_RATE)
    for step in (rows[:half], rows[half:]):
        (loss_of or oracle.own_loss)(expected, collator(step)).backward()
        optimizer.step()
        optimizer.zero_grad()
    args = extended(speedups=speedups, max_steps=2, remove_unused_columns=False, effective_batch_size=half, **settings)
    args.per_device_train_batch_size = settings.get("per_device_train_batch_size", half)
    trainer = build(model, args, Stream(rows), Custom if loss_of else None, data_collator=collator)
    trainer.train()
    oracle.assert_same_weights(model, expected)
    return trainer
