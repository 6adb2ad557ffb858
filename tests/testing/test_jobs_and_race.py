"""A report's jobs catch a wrong backend, and its race is fair. The backends are stand-ins that compute on the CPU."""

import gc
import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock
from weakref import WeakSet

import pytest
import torch
import transformers

import anychip
from anychip import portable
from anychip.contracts import Precision
from anychip.testing import worker
from anychip.testing.checks import hardware, race, race_workloads
from anychip.testing.checks.race_workloads import SIZES, sizes_for
from support.plugins import register_backend
from support.speedups import PACKING_OR_GROUPS
from support.wrong_backends import HidesItsGenerator, Kernel, Right, bf16, times, with_kernel


@pytest.fixture
def answer(tmp_path, monkeypatch):
    """Runs a check in this process, on a backend that offers bf16 and the portable speed-ups."""
    monkeypatch.setattr(race, "_TURN_SECONDS", 0)
    monkeypatch.setattr(race, "_RACE_SECONDS", 0)
    monkeypatch.setattr(race, "sizes_for", lambda _: list(SIZES[-1:]))
    monkeypatch.setattr(race, "_product_speed", lambda _: 1.0)
    monkeypatch.setattr(race, "gc", SimpleNamespace(collect=lambda: None))  # It is slow in a long test run.

    def run(function, case, create=Right, precision=None):
        class Offers:
            @anychip.hookimpl
            def anychip_precisions(self, backend):
                return [bf16(precision) if precision else portable.autocast_offer("bf16", "native", "so it says")]

            @anychip.hookimpl
            def anychip_speedups(self, backend):
                return portable.speedup_offers()

        register_backend("stand-in", create=create)
        anychip.register(Offers(), name="offers")
        return SimpleNamespace(**worker._answer(function, "stand-in", case, str(tmp_path)))

    return run


NEVER_CLIPS = with_kernel("_foreach_mul_", lambda *_: None, "running", needs_verification=False)
NEVER_LEARNS = with_kernel("_foreach_mul_", lambda right, each, _: right(each, torch.tensor(0.0)), "running")


@pytest.mark.parametrize(
    ("job", "create", "words"),
    [
        ("training", NEVER_CLIPS, "the saved weights of bert"),
        ("speedups", NEVER_CLIPS, "the saved weights of bert"),
        ("evaluation", with_kernel("tanh", times(2), "running", needs_verification=False), "evaluation's loss"),
        ("resume", HidesItsGenerator, "the resumed run's weights"),
        ("lora", NEVER_CLIPS, "the saved adapter"),
        ("bf16_weights", NEVER_LEARNS, "the fall of the loss"),
    ],
)
def test_a_job_fails_on_a_wrong_backend(answer, job, create, words):
    reply = answer(f"jobs:{job}_job", "fp32", create)
    assert reply.status == "failed"
    assert words in reply.detail


def test_a_job_fails_in_a_precision_that_does_nothing(answer):
    assert "as exactly as in fp32" in answer("jobs:training_job", "bf16", precision=Precision()).detail


def test_lora_is_skipped_without_peft(answer, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    assert answer("jobs:lora_job", "fp32").status == "skipped"


def test_the_jobs_follow_what_a_backend_offers(answer):
    jobs = ("training", "evaluation", "resume", "lora", "speedups", "bf16-weights")
    expected = {**{f"{job}-job": ["fp32", "bf16"] for job in jobs}, "race": ["bert", "llama"]}
    assert answer("hardware:hardware", "").data == expected


def test_a_gpu_is_named_and_counted_by_torch():
    module = mock.create_autospec(torch.cuda.get_device_name, return_value="Card")
    with mock.patch.multiple(torch.cuda, get_device_name=module, device_count=lambda: 1):
        device = torch.device("cuda", 0)
        assert (hardware._device_name(device), hardware._device_count(device)) == ("Card", 1)
    assert hardware._device_count(torch.device("cpu")) is None
    assert (hardware._device_name(torch.device("meta")), hardware._device_count(torch.device("meta"))) == (None, None)


def test_a_faster_device_gets_a_larger_race():
    assert [sizes_for(speed)[0] for speed in (1e8, 5e14)] == [SIZES[-1], SIZES[0]]
    assert sizes_for(5e14) == sorted(SIZES, key=lambda size: -size.operations)


def test_every_turn_has_the_same_uneven_batches_in_bf16_and_only_finished_steps_are_timed(answer, monkeypatch):
    """The clock is made up. A pass costs its seconds only once the device is read, as on one that runs behind."""
    turns, models, clock = [], WeakSet(), SimpleNamespace(now=0.0, queued=0.0)
    real_turn, real_cpu = race._Race._turn, torch.Tensor.cpu

    def turn(self, name, trainer, steps):
        seen, real_step = [], trainer.training_step
        assert list(models) == [], "an earlier turn still holds the device's memory"
        models.add(trainer.model)

        def training_step(model, inputs, *others):
            seen.append((inputs["attention_mask"].sum(1).tolist(), inputs["input_ids"].shape[1]))
            clock.queued += {"stock": 6, "anychip": 3, "speedups=True": 2}[name]
            return real_step(model, inputs, *others)

        kinds, trainer.training_step = set(), training_step
        trainer.model.classifier.register_forward_hook(lambda _, __, output: kinds.add(output.dtype))
        seconds = real_turn(self, name, trainer, steps)
        turns.append((name, seen[-steps:]))
        assert torch.bfloat16 in kinds
        return seconds

    def cpu(tensor):
        clock.now, clock.queued = clock.now + clock.queued, 0.0
        return real_cpu(tensor)

    monkeypatch.setattr(race._Race, "_turn", turn)
    monkeypatch.setattr(torch.Tensor, "cpu", cpu)
    monkeypatch.setattr(race, "perf_counter", lambda: clock.now)
    monkeypatch.setattr(race, "gc", gc)
    reply = answer("race:race", "bert", lambda context: Right(context, stock_devices=4))
    assert reply.detail.startswith("2.00 times the stock Trainer's speed, and 3.00 times with speedups=True")
    assert reply.figures["trainers"]["stock"]["step_seconds"] == [6, 6]
    assert PACKING_OR_GROUPS in reply.figures["trainers"]["speedups=True"]["speedups"]
    assert [name for name, _ in turns[-6:]] == [
        "stock",
        "anychip",
        "speedups=True",
        "speedups=True",
        "anychip",
        "stock",
    ]
    first = turns[0][1]
    assert all(batches == first for _, batches in turns)
    assert all(min(lengths) < max(lengths) == width for lengths, width in first)


def test_a_size_that_runs_out_of_memory_gives_way_and_a_broken_speed_up_costs_no_other_ratio(answer, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError("out of memory")

    class Small(Right):
        @contextmanager
        def running(self, model):
            with Kernel("embedding" if model.config.hidden_size > 64 else "", full):
                yield

    real = race._Race._own_turn
    monkeypatch.setattr(
        race._Race, "_own_turn", lambda self, name, on, steps: 1 / 0 if on else real(self, name, on, steps)
    )
    monkeypatch.setattr(race, "sizes_for", lambda _: [race_workloads.RaceSize(128, 1, 64, 2, 8), SIZES[-1]])
    reply = answer("race:race", "bert", Small)
    assert (reply.status, "speedups=True (ZeroDivisionError" in reply.detail) == ("failed", True)
    assert (reply.figures["out_of_memory_at_widths"], reply.figures["width"]) == ([128], 64)
    assert list(reply.figures["trainers"]) == ["stock", "anychip"]


@pytest.mark.parametrize(
    ("owner", "name", "value", "words"),
    [
        (transformers.TrainingArguments, "device", torch.device("cpu", 1), "takes cpu:1, and not cpu"),
        (transformers.Trainer, "train", None, "the stock Trainer fails here (TypeError"),
    ],
)
def test_there_is_no_race_without_the_stock_trainer_on_the_same_device(answer, monkeypatch, owner, name, value, words):
    monkeypatch.setattr(owner, name, value)
    reply = answer("race:race", "bert")
    assert reply.status == "skipped"
    assert words in reply.detail
