"""The labelled head on sharded and replicated models, in chunks, with ranks whose numbers of labels differ."""

from functools import partial
from unittest import mock

import peft
import pytest
import torch

from anychip.portable.speedups import labelled_head, lazy_head
from anychip.portable.speedups.lazy_logits import LazyLogits
from distributed import FULL, TENSOR
from distributed.cases import case
from support import oracle
from support.speedups import used
from support.tasks import COMPLETE, TRANSLATE, VOCABULARY
from support.trainers import build, extended, logged

CHUNK = 3


def with_an_adapter_on_the_head():
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    return peft.get_peft_model(COMPLETE.model("llama"), lora)


CAPPED = partial(COMPLETE.model, "gemma2", final_logit_softcapping=0.5, vocab_size=VOCABULARY + 1)
T5 = partial(TRANSLATE.model, "t5")


@case(2, full=(FULL, CAPPED, COMPLETE), tensor=(TENSOR, CAPPED, COMPLETE))
def the_labelled_head_matches_the_oracle(layout, make, task):
    rows, model, expected, sizes = task.rows(8), make(), make(), []
    if task is COMPLETE:  # One micro-batch of the second step has no label.
        unlabelled = rows[oracle.epoch_order(len(rows), 0)[-1]]
        unlabelled["labels"] = [-100] * len(unlabelled["labels"])
    create, summed_loss = labelled_head.create, lazy_head.summed_loss

    def noting(head, hidden, *others):
        sizes.append(len(hidden))
        return summed_loss(head, hidden, *others)

    settings = {"speedups": ["labelled_head"], "effective_batch_size": 4, "per_device_train_batch_size": 1}
    trainer = build(model, extended(**layout, **settings), rows)
    with (
        mock.patch.object(labelled_head, "create", lambda context, _: create(context, CHUNK * (VOCABULARY + 1))),
        mock.patch.object(lazy_head, "summed_loss", noting),
    ):
        trainer.train()
    assert used(trainer) == {"labelled_head"}, trainer.plan["speed-up labelled_head"].reason
    assert logged(trainer) == pytest.approx(oracle.train(expected, rows, 4), abs=1e-5)
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(oracle.evaluate(expected, rows), abs=1e-5)
    assert layout is FULL or max(sizes) > CHUNK


@case(
    2,
    exhaustive=True,
    full_t5=(FULL, T5, TRANSLATE),
    full_adapter=(FULL, with_an_adapter_on_the_head, COMPLETE),
    tensor_adapter=(TENSOR, with_an_adapter_on_the_head, COMPLETE),
)
def other_labelled_heads_match_the_oracle(layout, make, task):
    the_labelled_head_matches_the_oracle(layout, make, task)


@case(2)
def the_search_for_unused_weights_computes_no_logits():
    rows, model, expected = COMPLETE.rows(8), CAPPED(), CAPPED()
    settings = {"speedups": ["labelled_head"], "effective_batch_size": 4, "ddp_find_unused_parameters": True}
    trainer = build(model, extended(**settings, per_device_train_batch_size=2), rows)
    with mock.patch.object(LazyLogits, "computed", autospec=True, side_effect=LazyLogits.computed) as computed:
        trainer.train()
    assert (used(trainer), computed.call_count) == ({"labelled_head"}, 0)
    oracle.train(expected, rows, 4)
    oracle.assert_same_weights(model, expected)
