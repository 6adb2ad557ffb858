"""What a subclass or library meant by its sampler, its seeds and its scaling stands on several ranks."""

import pytest
import torch
import transformers

import anychip
from distributed import RANK
from distributed.cases import case
from support import oracle
from support.self_scaled import SELF_SCALED
from support.tasks import CAUSAL, CLASSIFY, Stream
from support.trainers import build, extended, logged, plain

STOCK = {"use_cpu": True, "ddp_backend": "gloo"}


@case(2, **{name: (make, True) for name, make in SELF_SCALED.items()}, by_rank=(SELF_SCALED["by_the_count"], False))
def a_loss_that_scales_itself_gets_the_stock_gradient(make, averages_tokens):
    settings = {**STOCK, "gradient_accumulation_steps": 2, "average_tokens_across_devices": averages_tokens}
    trainers = []
    for base in (transformers.Trainer, anychip.Trainer):
        trainers.append(make(base, CAUSAL.model("llama"), plain(**settings), CAUSAL.rows(40)))
        trainers[-1].train()
    stock, ours = trainers
    assert logged(ours) == pytest.approx(logged(stock), abs=1e-4)
    oracle.assert_same_weights(ours.model, stock.model, 1e-6)


@case(2)
def ranks_that_were_seeded_apart_stay_apart_on_a_stream():
    trainer = build(CLASSIFY.model("bert"), extended(max_steps=2), Stream(CLASSIFY.rows(16)))
    torch.manual_seed(RANK)
    trainer.train()
    first, second = trainer.runtime.collectives.all_gather_object(torch.rand(()).item())
    assert first != second


@case(2)
def reentrant_checkpointing_may_be_turned_on_again_in_each_step():
    class TurnsItOn(anychip.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            self.model.gradient_checkpointing_enable({"use_reentrant": True})
            return super().training_step(model, inputs, num_items_in_batch)

    examples, model, expected = CAUSAL.rows(24), CAUSAL.model("llama"), CAUSAL.model("llama")
    build(model, extended(), examples, TurnsItOn).train()
    oracle.train(expected, examples, 8)
    oracle.assert_same_weights(model, expected)
