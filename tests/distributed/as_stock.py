"""What a subclass or library meant by its sampler, its seeds and its scaling stands on several ranks."""

import pytest
import torch
import transformers
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

import anychip
from distributed import FULL, RANK, ZERO, each
from distributed.cases import case
from support import oracle
from support.self_scaled import SELF_SCALED, by_the_gathered_count, by_the_ranks
from support.subclasses import with_a_critic
from support.tasks import CAUSAL, CLASSIFY, Stream, collate
from support.trainers import build, extended, logged, plain

STOCK = {"use_cpu": True, "ddp_backend": "gloo"}


@case(2, **{name: (make, True) for name, make in SELF_SCALED.items()}, by_rank=(SELF_SCALED["by_the_count"], False))
@case(2, by_the_ranks=(by_the_ranks, True), by_the_gathered_count=(by_the_gathered_count, True))
def a_loss_that_scales_itself_gets_the_stock_gradient(make, averages_tokens):
    settings = {**STOCK, "gradient_accumulation_steps": 2, "average_tokens_across_devices": averages_tokens}
    trainers = []
    for base in (transformers.Trainer, anychip.Trainer):
        trainers.append(make(base, CAUSAL.model("llama"), plain(**settings), CAUSAL.rows(40)))
        trainers[-1].train()
    stock, ours = trainers
    assert logged(ours) == pytest.approx(logged(stock), abs=1e-4)
    oracle.assert_same_weights(ours.model, stock.model, 1e-6)


class EveryOtherPair:
    def __len__(self):
        return 4

    def __iter__(self):
        return iter([[n, n + 1] for n in range(0, 16, 2)][RANK::2])


OWN_LOADERS = {
    "nested": lambda rows: {"dataset": rows, "batch_sampler": BatchSampler(DistributedSampler(rows), 2, False)},
    "own_sampler": lambda rows: {"dataset": rows, "batch_sampler": EveryOtherPair()},
    "own_shard": lambda rows: {"dataset": rows[RANK::2], "batch_size": 2},
    "same_batches": lambda rows: {"dataset": rows, "batch_sampler": [[n, n + 1] for n in range(0, 16, 2)]},
}


@case(2, **each(OWN_LOADERS))
def a_loader_that_nobody_prepared_gives_each_example_once(settings):
    class OwnLoader(anychip.Trainer):
        def get_train_dataloader(self):
            return DataLoader(**settings(rows), collate_fn=collate)

        def training_step(self, model, inputs, num_items_in_batch=None):
            seen.extend(inputs["input_ids"][:, 0].tolist())
            return super().training_step(model, inputs, num_items_in_batch)

    rows, seen = [{"input_ids": [n, 1], "attention_mask": [1, 1], "labels": n % 3} for n in range(3, 19)], []
    trainer = build(CLASSIFY.model("bert"), extended(), rows, OwnLoader)
    assert trainer.train().global_step == 4
    assert sorted(trainer.runtime.collectives.all_gather(torch.tensor(seen)).tolist()) == list(range(3, 19))


@case(2)
def saving_sharded_state_by_hand_is_refused():
    with pytest.raises(anychip.AnychipError, match="trainer.runtime.save"):
        build(CLASSIFY.model("bert"), extended(zero_1=True))._save_optimizer_and_scheduler(".")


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


@case(2)
def a_second_trained_model_is_averaged_over_the_ranks():
    args, results = {**STOCK, "gradient_accumulation_steps": 2}, []
    for base in (transformers.Trainer, anychip.Trainer):
        trainer, critic = with_a_critic(base, CLASSIFY.model("bert"), plain(**args), CLASSIFY.rows(32))
        trainer.train()
        results.append(torch.nn.ModuleList([trainer.model, critic]))
    oracle.assert_same_weights(*results, 1e-6)


@case(2, **each({"full": FULL, "zero": ZERO}))
def a_second_model_trains_as_under_data_parallel(layout):
    outputs = []
    for settings in ({}, layout):
        trainer, critic = with_a_critic(
            anychip.Trainer, CLASSIFY.model("bert"), extended(**settings), CLASSIFY.rows(16)
        )
        trainer.train()
        outputs.append(trainer.accelerator.get_state_dict(critic))
    torch.testing.assert_close(*outputs)


@case(2)
def ranks_stay_equal_when_all_skip_a_steps_last_micro_batch():
    class Skipping(anychip.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            if self.accelerator.sync_gradients:
                return model(**inputs).loss.detach() * 0
            return super().training_step(model, inputs, num_items_in_batch)

    trainer = build(CLASSIFY.model("bert"), extended(gradient_accumulation_steps=2), CLASSIFY.rows(16), Skipping)
    trainer.train()
    first, second = trainer.runtime.collectives.all_gather_object(trainer.model.classifier.weight.detach())
    assert torch.equal(first, second)
    assert not torch.equal(first, CLASSIFY.model("bert").classifier.weight)
