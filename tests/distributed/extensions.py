"""Subclasses and sampling strategies keep their meaning in several processes."""

import copy

import pytest
import torch
import transformers

from anychip import Trainer, adapt
from distributed.cases import case
from support import oracle
from support.subclasses import Clipping, From2023
from support.tasks import CAUSAL, CLASSIFY, TRANSLATE, collate
from support.trainers import ADAMW, LIKE_THE_ORACLE, build, extended, logged


def assert_like_the_oracle(model, rows, cls=None, settings=(), **how):
    expected = copy.deepcopy(model)
    losses = oracle.train(expected, rows, 16, **how)
    trainer = build(model, extended(gradient_accumulation_steps=2, **dict(settings)), rows, cls)
    trainer.train()
    oracle.assert_same_weights(model, expected)
    assert logged(trainer) == pytest.approx(losses, abs=1e-5)


@case(2)
def overrides_with_old_signatures():
    old = adapt(type("Old", (From2023, transformers.Trainer), {}))
    assert_like_the_oracle(CLASSIFY.model("bert"), CLASSIFY.rows(21), old, shuffle=False, loss_of=From2023.loss_of)


@case(2)
def class_weights_and_a_resume():
    def loss_of(model, batch):
        return torch.nn.functional.cross_entropy(model(**batch).logits, batch["labels"], torch.tensor([1, 0.3, 9]))

    class Weighted(Trainer):
        def compute_loss(self, model, inputs, **_):
            return loss_of(model, inputs)

    model, rows, saving = CLASSIFY.model("bert"), CLASSIFY.rows(37), {"save_strategy": "steps", "save_steps": 1}
    assert_like_the_oracle(model, rows, Weighted, saving, loss_of=loss_of)
    resumed = build(CLASSIFY.model("bert"), extended(gradient_accumulation_steps=2), rows, Weighted)
    resumed.train("out/checkpoint-1")
    oracle.assert_same_weights(resumed.model, model, 0)


@case(2)
def clipping_by_hand():
    assert_like_the_oracle(CLASSIFY.model("bert"), CLASSIFY.rows(17), Clipping, max_norm=Clipping.MAX_NORM)


@case(2)
def rebalanced_batches():
    settings = {"train_sampling_strategy": "batch_rebalance"}
    assert_like_the_oracle(CAUSAL.model("llama"), CAUSAL.rows(33, longest=30), settings=settings)


@case(2)
def generation_with_zero_1_and_a_resume():
    rows = TRANSLATE.rows(13)

    def run(folder, resume=None):
        settings = {**LIKE_THE_ORACLE, **ADAMW, "output_dir": folder, "save_strategy": "steps", "save_steps": 1}
        args = adapt(transformers.Seq2SeqTrainingArguments)(**settings, zero_1=True, predict_with_generate=True)
        trainer = build(TRANSLATE.model("t5", 0.1), args, rows, adapt(transformers.Seq2SeqTrainer))
        trainer.train(resume)
        return trainer

    whole, resumed = run("whole"), run("resumed", "whole/checkpoint-1")
    oracle.assert_same_weights(resumed.model, whole.model, 0)
    assert "in 2 shards" in whole.plan["zero_1"].reason
    texts = whole.predict(rows, max_length=5, min_length=5).predictions
    with torch.no_grad():
        batch = collate(rows)
        expected = whole.model.generate(
            batch["input_ids"], attention_mask=batch["attention_mask"], max_length=5, min_length=5
        )
    assert texts[:, :5].tolist() == expected.tolist()
    with whole.accelerator.split_between_processes([1, 2, 3], apply_padding=True) as part:
        assert part == [[1, 2], [3, 3]][whole.args.process_index]
