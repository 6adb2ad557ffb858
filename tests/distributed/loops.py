"""Hand-written loops on `Runtime.train_step`, on several ranks."""

import signal

import pytest
import torch
from torch.utils.data import DataLoader

from anychip import Runtime
from distributed import FULL, LAYOUTS, RANK, ZERO, each
from distributed.cases import case
from support import oracle
from support.faults import fits
from support.loops import prepared, train
from support.tasks import CLASSIFY, COMPLETE, collate
from support.trainers import ADAMW, build, extended


def assert_matches_the_oracle(runtime, model, examples, results):
    expected, saved = COMPLETE.model("llama"), COMPLETE.model("llama")
    losses = oracle.train(expected, examples, 16, shuffle=False)
    assert [result.loss.item() for result in results] == pytest.approx(losses, abs=1e-5)
    runtime.save("saved", model)
    oracle.assert_same_weights(saved.from_pretrained("saved"), expected)


@case(2, **each(LAYOUTS))
def a_loop_accumulates_as_the_oracle_steps(layout):
    # The last step has one example, so one rank has none.
    runtime, examples, model = Runtime(**layout), COMPLETE.rows(33), COMPLETE.model("llama")
    assert_matches_the_oracle(runtime, model, examples, train(runtime, model, examples, 16, micro_batch_size=3))


@case(2, **each({"data": {}, "zero": ZERO}))
def a_loop_accumulates_and_runs_out_of_memory_on_one_rank(layout):
    runtime, examples, model, steps = Runtime(**layout), COMPLETE.rows(37), COMPLETE.model("llama"), []
    fits(model, lambda ids: RANK == 0 or not steps or len(ids) <= 3, in_backward=True)
    module, optimizer = prepared(runtime, model)
    for batch in runtime.prepare(DataLoader(examples, 16, collate_fn=collate)):
        steps.append(runtime.train_step(module, optimizer, batch, oracle.own_loss, micro_batch_size=5))
    assert runtime.plan["rows per training pass"].value == 3
    assert_matches_the_oracle(runtime, model, examples, steps)


@case(2)
def a_loop_may_evaluate_before_and_after_a_step():
    def summed(model, batch):
        return model(**batch).loss * len(batch["labels"]) / 4

    runtime, examples, expected = Runtime(), CLASSIFY.rows(9), CLASSIFY.model("bert")
    module, optimizer = prepared(runtime, model := CLASSIFY.model("bert"))
    training, held_out = (runtime.prepare(DataLoader(examples, 4, collate_fn=collate)) for _ in "12")
    for batch in training:
        assert sum(len(runtime.gather_rows(each["labels"])) for each in held_out) == 9
        runtime.train_step(module, optimizer, batch, summed)
        module(**batch)
    oracle.train(expected, examples, 4, shuffle=False, loss_of=summed)
    oracle.assert_same_weights(model, expected)


@case(2)
def a_signal_to_one_rank_reaches_every_loop():
    with pytest.raises(SystemExit, match="143"), Runtime().catch_signals() as signals:
        assert not signals.received()
        if RANK == 1:
            signal.raise_signal(signal.SIGTERM)
        assert signals.received()
        signals.exit()


@case(2, **each({"zero": ZERO, "full": FULL}))
def a_trainers_runtime_saves_its_sharded_state(layout):
    trainer = build(CLASSIFY.model("bert"), extended(**ADAMW, **layout), CLASSIFY.rows(16))
    trainer.train()
    trainer.save_model("expected")
    trainer.runtime.save("saved", trainer.model, trainer.optimizer)
    load = CLASSIFY.model("bert").from_pretrained
    oracle.assert_same_weights(load("saved"), load("expected"), 0)
    shards = [torch.load(f"saved/optimizer-{rank}.pt", weights_only=True)["state"] for rank in (0, 1)]
    assert len(shards[0] | shards[1]) == len(list(trainer.model.parameters()))
