"""Autocast covers a model's forward pass wherever it is called from, and nothing else."""

import pytest
import torch
from torch.nn import functional

import anychip
from anychip.checks.index_guard import IndexGuard
from support import oracle
from support.tasks import CLASSIFY, COMPLETE
from support.trainers import build, extended, logged

pytestmark = pytest.mark.filterwarnings("error::anychip.AnychipWarning")


def test_an_evaluation_during_training_does_not_leave_autocast_on():
    rows = CLASSIFY.rows(8)
    build(CLASSIFY.model("bert"), extended(bf16=True, eval_strategy="steps"), rows, eval_dataset=rows).train()
    assert not torch.is_autocast_enabled("cpu")


def test_the_bare_model_is_autocast_beside_its_compiled_wrapper():
    gaps = []

    class Twice(anychip.Trainer):
        def compute_loss(self, model, inputs, **_):
            outputs = model(**inputs)
            with torch.no_grad():
                gaps.append((model is self.model, (self.model(**inputs).logits - outputs.logits).abs().max().item()))
            return outputs.loss

    args = extended(bf16=True, torch_compile=True, torch_compile_backend="eager", max_steps=1)
    build(CLASSIFY.model("bert", num_hidden_layers=1), args, CLASSIFY.rows(4), Twice).train()
    assert gaps == [(False, 0)]
    assert not torch.is_autocast_enabled("cpu")


def test_a_kernel_that_refuses_fp32_is_probed_in_the_runs_precision(monkeypatch):
    rows, stock = COMPLETE.rows(8), functional.scaled_dot_product_attention
    expected = oracle.train(COMPLETE.model("llama"), rows, 8)

    def stand_in_for_flash_attention(query, *args, **keywords):
        if not torch.is_autocast_enabled("cpu"):
            raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
        return stock(query, *args, **keywords)

    monkeypatch.setattr(functional, "scaled_dot_product_attention", stand_in_for_flash_attention)
    args = extended(bf16=True, per_device_train_batch_size=2, gradient_accumulation_steps=4)
    trainer = build(COMPLETE.model("llama"), args, rows)
    trainer.train()
    assert trainer.plan["loss"].value == "a mean over predicted tokens"
    assert logged(trainer) == pytest.approx(expected, rel=5e-3)
    assert trainer.evaluate(rows)["eval_loss"] < expected[0]


SCORES = torch.zeros(2, 3)


@pytest.mark.parametrize(
    "look_up",
    [
        lambda labels: SCORES.gather(1, labels[:, None]),
        lambda labels: SCORES.clone().scatter_(1, labels[:, None], 1.0),
        lambda labels: SCORES[torch.tensor([True, True]), labels],
        lambda labels: SCORES.index_select(-1, labels),
        lambda labels: functional.embedding(labels, SCORES.t()),
        lambda labels: functional.cross_entropy(SCORES, labels, ignore_index=0),
        lambda labels: functional.binary_cross_entropy(SCORES[:, 0], labels / 2),
        lambda labels: functional.multi_margin_loss(SCORES, labels),
        lambda labels: functional.multilabel_margin_loss(SCORES, labels[:, None].repeat(1, 3)),
        lambda labels: SCORES[0].take(labels),
        lambda labels: SCORES.index_fill(1, labels, 1.0),
    ],
)
def test_a_bad_index_in_a_probe_is_caught_before_the_device_sees_it(look_up):
    with IndexGuard():
        look_up(torch.tensor([0, 2]))
        for label in (-100, 3):
            with pytest.raises(IndexError, match="an index or target of aten"):
                look_up(torch.tensor([0, label]))
