"""On a backend where no gain has been measured, speed-ups must win a timing. The clock is a stand-in."""

import json
from pathlib import Path

import pytest
import torch

from anychip.checks import speedup_timing
from anychip.runtime.step import speedup_obstacles
from support import oracle
from support.faults import fits
from support.offered_speedups import offer, slightly_wrong
from support.plugins import register_backend
from support.tasks import COMPLETE
from support.trainers import build, extended

ROWS = COMPLETE.rows(8)


class Clock:
    """Each pass through the model takes a second, of which the speed-up "quick" saves `saving`."""

    def __init__(self):
        self.now, self.saving, self.readings = 0.0, 0.5, 0

    def read(self):
        self.readings += 1
        return self.now

    def model(self, dropout=0.0):
        model = COMPLETE.model("llama", dropout, num_hidden_layers=1)
        model.get_input_embeddings().register_forward_pre_hook(lambda *_: self.advance(1))
        return model

    def advance(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(speedup_timing, "perf_counter", clock.read)
    monkeypatch.setattr(speedup_obstacles, "_FEWEST_WEIGHTS", 0)
    monkeypatch.setattr(speedup_obstacles, "FEWEST_BATCHES", 2)
    monkeypatch.setattr("anychip.checks.speedup_check._FEWEST_SAMPLES", 0)
    register_backend("unmeasured")
    offer({"quick": lambda output: clock.advance(-clock.saving), "wrong": slightly_wrong})
    return clock


def trained(model, resume=None, **settings):
    trainer = build(model, extended(verify=False, **settings), ROWS)
    trainer.train(resume)
    return trainer


@pytest.mark.parametrize(("saving", "verdict"), [(0.5, "kept"), (0.05, "dropped"), (-1, "dropped")])
def test_they_are_kept_only_for_a_clear_gain(clock, saving, verdict):
    clock.saving = saving
    plan = trained(clock.model()).plan
    times = f"a pass over 4 examples took {1000 * (1 - saving):,.1f} ms with them, and took 1,000.0 ms without"
    assert plan.to_dict()["speed-ups timed"] == {"value": verdict, "reason": times}
    assert plan["speed-up quick"].value == ("used" if verdict == "kept" else "not used")
    assert "changed the result" in plan["speed-up wrong"].reason


def test_warming_up_is_not_timed(clock):
    shapes = set()

    def slow_at_first_sight(output):
        clock.advance(0 if output.shape in shapes else 100)
        shapes.add(output.shape)

    offer({"compiling": slow_at_first_sight})
    assert "took 500.0 ms with them" in trained(clock.model()).plan["speed-ups timed"].reason


def test_those_that_were_measured_stay_whatever_the_others_do(clock):
    offer({"measured": lambda output: clock.advance(-0.5)}, default=True)
    clock.saving = 0
    plan = trained(clock.model()).plan
    assert (plan["speed-up measured"].value, plan["speed-up quick"].value) == ("used", "not used")


def test_the_timing_leaves_no_trace(clock):
    timed, plain = clock.model(0.3), clock.model(0.3)
    assert trained(timed).plan["speed-ups timed"].value == "kept"
    trained(plain, speedups=False)
    oracle.assert_same_weights(timed, plain, 0)


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_batch_that_fits_only_with_them(clock, in_backward):
    clock.saving, model, expected = -1, clock.model(), clock.model()
    rows, mlp = COMPLETE.rows(10), model.model.layers[0].mlp
    fits(model, lambda ids: len(ids) < 5 or bool(mlp._forward_hooks), in_backward=in_backward)
    (trainer := build(model, extended(verify=False, per_device_train_batch_size=5), rows)).train()
    assert trainer.plan["speed-ups timed"].reason.endswith("ran out of memory without")
    oracle.train(expected, rows, 5)
    oracle.assert_same_weights(model, expected)


def test_a_batch_that_fits_in_neither_way_is_halved(clock):
    args = extended(verify=False, per_device_train_batch_size=8, auto_find_batch_size=True, max_steps=2)
    with pytest.warns(UserWarning, match="Out of memory"):
        (trainer := build(fits(clock.model(), lambda ids: len(ids) < 8), args, ROWS)).train()
    assert trainer.plan["speed-ups timed"].reason.startswith("a pass over 4 examples took 500.0 ms")


@pytest.mark.parametrize("saving", [0.5, 0])
def test_a_resume_keeps_the_verdict(clock, saving):
    clock.saving = saving
    first = trained(clock.model(), save_strategy="steps", save_steps=1).plan
    clock.saving, clock.readings = 0.5 - saving, 0
    resumed = trained(clock.model(), "out/checkpoint-1").plan
    topics = ("speed-ups timed", "speed-up quick")
    assert ([resumed[topic] for topic in topics], clock.readings) == ([first[topic] for topic in topics], 0)
    assert json.loads(Path("out/checkpoint-1/anychip.json").read_text())["speedups"]["timing"]["without_them"] == 1
    assert trained(clock.model(), "out/checkpoint-1", speedups=True).plan["speed-up quick"].value == "used"


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"speedups": True}, "a test"),
        ({"speedups": ["quick"]}, "a test"),
        ({"full_determinism": True}, "deterministic runs differ"),
        ({"max_steps": 1}, "too short to time"),
    ],
)
def test_what_skips_the_timing(clock, settings, reason):
    try:
        plan = trained(clock.model(), **settings).plan
    finally:
        torch.use_deterministic_algorithms(False)
    assert (clock.readings, "speed-ups timed" in plan, reason in plan["speed-up quick"].reason) == (0, False, True)


def test_only_a_models_first_evaluation_is_timed(clock):
    trainer = build(clock.model(), extended(per_device_eval_batch_size=4))
    trainer.evaluate(ROWS)
    readings, clock.saving = clock.readings, 0
    trainer.evaluate(ROWS)
    assert (trainer.plan["evaluation speed-up quick"].value, clock.readings) == ("used", readings)
    assert readings


def test_the_printed_plan_sums_them_up(clock):
    plan = trained(clock.model()).plan
    rows = [line.split("  ")[0] for line in str(plan).splitlines() if line.startswith("speed")]
    assert rows == ["speedups", "speed-ups timed"]
    assert (plan["speedups"].value, plan["speedups"].reason.split(";")[0]) == ("1 of 2", "quick")
    assert plan.to_dict().keys() >= {"speed-up quick", "speed-up wrong"}
