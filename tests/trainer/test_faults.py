"""Running out of memory, steps that are not finite, and signals."""

import math
import os
import resource
import signal
import sys
import warnings
from types import SimpleNamespace

import psutil
import pytest
import torch

from anychip import AnychipError
from anychip.runtime.step import signals
from support import oracle
from support.faults import At, fits
from support.saving import checkpoints, trainer_for
from support.tasks import CAUSAL, CLASSIFY, COMPLETE, REGRESS, TAG, Stream
from support.trainers import ADAMW, build, extended, logged, plain

FINDING = {"auto_find_batch_size": True, "per_device_train_batch_size": 16, "per_device_eval_batch_size": 16}


@pytest.mark.parametrize(
    ("task", "family", "most", "error", "in_backward"),
    [
        (CLASSIFY, "bert", 5, torch.OutOfMemoryError, False),
        (TAG, "bert", 3, MemoryError, True),
        (CAUSAL, "gpt2", 1, torch.OutOfMemoryError, False),
        (COMPLETE, "llama", 2, torch.OutOfMemoryError, True),
    ],
)
def test_a_step_that_runs_out_of_memory_is_redone_in_pieces(task, family, most, error, in_backward):
    rows, expected = task.rows(37), task.model(family)
    model = fits(task.model(family), lambda ids: len(ids) <= most, error, in_backward=in_backward)
    trainer = build(model, plain(**FINDING), rows)
    assert trainer.train().metrics["split_steps"] == 1
    assert logged(trainer) == pytest.approx(oracle.train(expected, rows, 16), abs=1e-5)
    oracle.assert_same_weights(model, expected)
    output, whole = trainer.predict(rows), build(expected, plain(**FINDING), rows).predict(rows)
    assert output.metrics["test_loss"] == pytest.approx(oracle.evaluate(expected, rows), abs=1e-5)
    torch.testing.assert_close(output.predictions, whole.predictions, atol=1e-4, rtol=0)


def test_one_long_row_late_in_the_run_redoes_only_its_step():
    rows, expected, passes = CLASSIFY.rows(48), CLASSIFY.model("bert"), []
    rows[40] = {"input_ids": [5] * 60, "attention_mask": [1] * 60, "labels": 1}
    model = fits(CLASSIFY.model("bert"), lambda ids: passes.append(len(ids)) or ids.numel() < 500)
    build(model, plain(**FINDING, max_steps=3), Stream(rows)).train()
    oracle.train(expected, rows, 16, shuffle=False)
    oracle.assert_same_weights(model, expected)
    assert (passes.count(16), passes[-2:]) == (3, [8, 8])


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on the address space")
def test_a_real_allocation_failure():
    rows, expected, model = CLASSIFY.rows(16), CLASSIFY.model("bert"), CLASSIFY.model("bert")

    def allocate(module, inputs, output):
        torch.empty(len(output[0]), 2**27)  # Never written to, so it takes address space but no memory.

    model.bert.register_forward_hook(allocate)
    trainer, limits = build(model, plain(**FINDING), rows), resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 3 * 2**30, limits[1]))
    try:
        trainer.train()
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    oracle.train(expected, rows, 16)
    oracle.assert_same_weights(model, expected)
    assert trainer.plan["rows per training pass"].value == 4


@pytest.mark.parametrize(
    ("settings", "most", "seen"),
    [
        ({"auto_find_batch_size": False}, 4, {4}),
        ({"per_device_train_batch_size": 2}, 4, {2}),
        ({}, 3, {4, 2}),
    ],
    ids=["flag off", "the user's is smaller", "less fits"],
)
def test_the_size_that_was_found_is_resumed(settings, most, seen):
    rows, passes = CLASSIFY.rows(32), set()
    saving = {**FINDING, "save_strategy": "steps", "save_steps": 1}
    whole = build(fits(CLASSIFY.model("bert"), lambda ids: len(ids) <= 5), plain(**saving), rows)
    whole.train()
    model = fits(CLASSIFY.model("bert"), lambda ids: passes.add(len(ids)) or len(ids) <= most)
    build(model, plain(**{**saving, **settings}), rows).train("out/checkpoint-1")
    oracle.assert_same_weights(model, whole.model)
    assert passes - {1} == seen  # A probe of the width has one example.


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "Set auto_find_batch_size=True"),
        (FINDING, r"Even one example of \d+ tokens does not fit.*gradient_checkpointing"),
    ],
)
def test_what_cannot_be_redone_says_what_to_do(settings, message):
    trainer = build(fits(CAUSAL.model("gpt2"), lambda ids: False), plain(**settings), CAUSAL.rows(4))
    with pytest.raises(torch.OutOfMemoryError, match=message) as caught:
        trainer.train()
    assert isinstance(caught.value, AnychipError)


def test_running_out_of_memory_elsewhere_does_not_restart_the_run():
    def fail():
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    trainer = build(CLASSIFY.model("bert"), plain(**FINDING), CLASSIFY.rows(32), callbacks=[At("on_step_end", 1, fail)])
    with pytest.raises(AnychipError, match="outside a forward or backward pass"):
        trainer.train()
    assert (trainer.state.global_step, trainer.args.auto_find_batch_size) == (1, True)


class Normed(torch.nn.Module):
    def __init__(self, most=99):
        super().__init__()
        self.most, self.norm, self.head = most, torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 1)

    def forward(self, features, labels):
        hidden = self.norm(features)
        if len(features) > self.most:
            raise torch.OutOfMemoryError
        return {"loss": (self.head(hidden)[:, 0] - labels).square().mean()}


def points(count):
    return [{"features": [n % 5 / 3, n % 3 / 2], "labels": n / 9} for n in range(count)]


def test_a_loss_of_the_whole_batch_warns_once_and_the_failed_pass_leaves_no_trace():
    model = Normed(most=8)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        build(model, plain(**FINDING), points(48)).train()
    assert sum("depends on the whole batch" in str(warning.message) for warning in caught) == 1
    assert model.norm.num_batches_tracked == 6


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_step_that_is_not_finite_changes_nothing(value):
    rows, models = points(12), [Normed(), Normed()]
    models[1].load_state_dict(models[0].state_dict())
    spoilt = [*rows[:4], *[{"features": [value, 0.0], "labels": 0.0}] * 4, *rows[4:]]
    settings = {**ADAMW, "lr_scheduler_type": "constant"}
    clean = build(models[0], plain(**settings, max_steps=3), Stream(rows))
    faulty = build(models[1], plain(**settings, max_steps=4), Stream(spoilt))
    clean.train()
    assert faulty.train().metrics["skipped_steps"] == 1
    oracle.assert_same_weights(models[1].state_dict(), models[0].state_dict(), 0)
    oracle.assert_same_weights(*(each.optimizer.state_dict()["state"] for each in (faulty, clean)), 0)


class Centred(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 1)
        self.register_buffer("mean", torch.zeros(2))

    def forward(self, features, labels):
        self.mean = self.mean.lerp(features.mean(0), 0.1)
        return {"loss": (super().forward(features - self.mean)[:, 0] - labels).square().mean()}


def test_a_buffer_that_follows_the_data_is_not_spoilt():
    rows = points(12)
    rows[5]["features"] = [torch.nan] * 2
    trainer = build(Centred(), plain(), rows)
    with pytest.warns(UserWarning, match="not finite"):
        assert trainer.train().metrics["skipped_steps"] == 1
    assert trainer.model.mean.isfinite().all()


def test_the_limit_on_steps_that_are_not_finite_can_be_set():
    rows = [{**row, "labels": math.nan} for row in REGRESS.rows(40)]
    trainer = build(REGRESS.model("bert"), extended(max_nonfinite_steps=3), rows)
    with pytest.raises(AnychipError, match="not finite in 3 steps in a row"):
        trainer.train()


def test_weights_that_are_not_finite_are_never_committed():
    trainer = trainer_for({"save_total_limit": 1})
    trainer.add_callback(At("on_step_end", 2, lambda: trainer.model.classifier.bias.data.fill_(math.nan)))
    with pytest.raises(AnychipError, match="'classifier.bias' is not finite"):
        trainer.train()
    assert checkpoints() == ["checkpoint-1"]


@pytest.mark.parametrize(
    ("number", "event", "steps", "saved"),
    [
        (signal.SIGTERM, "on_step_begin", 0, 1),
        (signal.SIGINT, "on_step_begin", 2, 3),  # An evaluation is due, and waits.
        (signal.SIGTERM, "on_prediction_step", 6, 6),
        (signal.SIGINT, "on_epoch_end", 4, 4),
        (signal.SIGTERM, "on_step_begin", 7, 8),
        (signal.SIGTERM, "on_train_end", 8, 8),
    ],
)
def test_a_signal_saves_and_stops_and_the_run_goes_on_unchanged(number, event, steps, saved, capsys):
    settings = {"save_strategy": "no", "eval_strategy": "steps", "eval_steps": 3, "logging_steps": 2}
    whole, handlers = trainer_for(settings), [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)]
    whole.train()
    with pytest.raises(SystemExit) as stop:
        trainer_for(settings, callbacks=[At(event, steps, lambda: signal.raise_signal(number))]).train()
    assert (stop.value.code, checkpoints()) == (128 + number, [f"checkpoint-{saved}"])
    assert isinstance(stop.value, KeyboardInterrupt) == (number == signal.SIGINT)
    assert "resume_from_checkpoint='auto'" in capsys.readouterr().err
    assert [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)] == handlers
    resumed = trainer_for(settings, seed=1)
    resumed.train("auto")
    oracle.assert_same_weights(resumed.model, whole.model, 0)
    for name in ("loss", "eval_loss", "train_loss"):
        assert logged(resumed, name) == logged(whole, name)


def test_a_signal_waits_for_save_model(monkeypatch):
    trainer = trainer_for()
    save = trainer.model.save_pretrained
    monkeypatch.setattr(
        trainer.model, "save_pretrained", lambda *a, **k: (signal.raise_signal(signal.SIGINT), save(*a, **k))
    )
    with pytest.raises(KeyboardInterrupt):
        trainer.save_model("saved")
    oracle.assert_same_weights(type(trainer.model).from_pretrained("saved"), trainer.model, 0)


def test_a_second_signal_stops_at_once():
    def twice():
        signal.raise_signal(signal.SIGTERM)
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        trainer_for(callbacks=[At("on_step_begin", 0, twice)]).train()
    assert checkpoints() == []


def test_a_signal_that_comes_twice_at_once_is_one(monkeypatch):
    def send(*_):
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(signals, "time", SimpleNamespace(sleep=send))
    with pytest.raises(SystemExit):
        trainer_for({"save_strategy": "no"}, callbacks=[At("on_step_begin", 0, send)]).train()
    assert checkpoints() == ["checkpoint-1"]


def test_a_forked_child_gets_the_signal_that_ends_it(monkeypatch):
    def as_a_child():
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(os, "getpid", lambda: 0)
            signal.raise_signal(signal.SIGINT)

    trainer_for({"max_steps": 1}, callbacks=[At("on_step_begin", 0, as_a_child)]).train()
