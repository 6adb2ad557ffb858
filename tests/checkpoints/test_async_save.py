"""Checkpoints that are written while training goes on."""

import resource
import signal
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import peft
import pytest
import torch
import transformers

import anychip
from anychip import AnychipError
from anychip.checkpoints import files, snapshot
from anychip.cli import main
from support.faults import At
from support.oracle import assert_same_weights
from support.plugins import python
from support.saving import ROWS, SAVING, assert_same_state, checkpoints, contents, trainer_for
from support.tasks import CLASSIFY
from support.trainers import Events, build, extended

IN_BACKGROUND = {"async_save": True}


@pytest.fixture
def disk():
    """A disk that writes nothing until this event is set."""
    is_ready, save_all = threading.Event(), files.save_all

    def slowly(*arguments):
        assert is_ready.wait(60)
        return save_all(*arguments)

    with mock.patch.object(files, "save_all", slowly):
        yield is_ready
        is_ready.set()


def test_training_goes_on_and_the_checkpoint_is_of_the_step_that_saved(disk):
    settings, seen, events = {"save_steps": 3, "max_steps": 6}, [], Events()

    def look_and_release():
        seen.extend(Path("out").glob("checkpoint-*"))
        disk.set()

    trainer = trainer_for(settings | IN_BACKGROUND, callbacks=[events, At("on_step_end", 5, look_and_release)])
    trainer.train()
    trainer_for({**settings, "output_dir": "at-once"}).train()
    assert seen == []
    assert [step for name, step, _ in events.seen if name == "on_save"] == [3, 6]
    assert_same_state("out/checkpoint-3", "at-once/checkpoint-3")
    for name in ("scheduler.pt", "trainer_state.json"):
        assert Path("out/checkpoint-3", name).read_bytes() == Path("at-once/checkpoint-3", name).read_bytes()
    resumed = trainer_for(settings, seed=1)
    resumed.train("out/checkpoint-3")
    assert_same_weights(resumed.model, trainer.model, 0)


def test_later_saves_reuse_the_first_snapshots_memory():
    settings = {"max_steps": 3}
    with mock.patch.object(snapshot, "np", wraps=np) as numpy:
        counts = []
        counting = [At("on_step_end", step, lambda: counts.append(numpy.empty.call_count)) for step in (1, 2)]
        numpy.uint8 = np.uint8
        trainer_for(settings | IN_BACKGROUND, callbacks=counting).train()
    assert counts[0] < counts[1] == numpy.empty.call_count
    trainer_for({**settings, "output_dir": "at-once"}).train()
    for step in (1, 2, 3):
        assert_same_state(f"out/checkpoint-{step}", f"at-once/checkpoint-{step}")


def test_a_snapshot_keeps_its_memory_until_it_is_written():
    def write_while_another_is_taken(contents):
        memory.snapshot({"weight": torch.ones(4)})
        return contents["weight"].tolist()

    memory = snapshot.SnapshotMemory()
    assert memory.write(write_while_another_is_taken, memory.snapshot({"weight": torch.zeros(4)})) == [0] * 4


def test_callbacks_hear_of_complete_checkpoints_and_rotation_keeps_the_best():
    class Verify(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            complete.append(Path(f"out/checkpoint-{state.global_step}/anychip.json").exists())

    complete, scores = [], iter([1, 9, 2, 3])
    best = {"eval_strategy": "steps", "metric_for_best_model": "score", "load_best_model_at_end": True}
    settings = {**best, **IN_BACKGROUND, "save_total_limit": 1, "max_steps": 4}
    trainer = trainer_for(settings, compute_metrics=lambda _: {"score": next(scores)}, callbacks=[Verify])
    trainer.train()
    assert (complete, checkpoints()) == ([True] * 4, ["checkpoint-2", "checkpoint-4"])
    assert_same_weights(trainer.model, type(trainer.model).from_pretrained("out/checkpoint-2"), 0)


def test_a_signal_waits_for_the_checkpoint():
    stopping = At("on_step_begin", 1, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        trainer_for(IN_BACKGROUND, callbacks=[stopping]).train()
    assert (checkpoints(), main(["checkpoints", "out"])) == (["checkpoint-1", "checkpoint-2"], 0)


def test_a_run_that_fails_still_completes_its_checkpoint(disk):
    def fail():
        disk.set()
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        trainer_for(IN_BACKGROUND, callbacks=[At("on_step_begin", 1, fail)]).train()
    assert (checkpoints(), main(["checkpoints", "out"])) == (["checkpoint-1"], 0)


def test_a_full_disk_stops_the_run_and_rotates_nothing():
    trainer_for({"max_steps": 1}).train()
    before, limits = contents("out"), resource.getrlimit(resource.RLIMIT_FSIZE)
    trainer = trainer_for({**IN_BACKGROUND, "save_total_limit": 1})
    resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, limits[1]))
    try:
        with pytest.raises(AnychipError, match="Cannot write.*checkpoint-2.*untouched"):
            trainer.train(True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (contents("out"), checkpoints()) == (before, ["checkpoint-1"])


def test_an_adapter_resumes():
    def adapted():
        model = peft.get_peft_model(CLASSIFY.model("bert"), peft.LoraConfig(r=2, task_type="SEQ_CLS"))
        return build(model, extended(**SAVING, **IN_BACKGROUND, max_steps=3), ROWS)

    whole, resumed = adapted(), adapted()
    whole.train()
    resumed.train("out/checkpoint-1")
    assert_same_weights(resumed.model, whole.model, 0)


class AddsAFile(anychip.Trainer):
    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)
        Path(f"out/checkpoint-{self.state.global_step}/notes.txt").touch()


class PreparesFirst(anychip.Trainer):
    def _save_checkpoint(self, model, trial):
        self.create_model_card()
        super()._save_checkpoint(model, trial)


def test_a_subclass_that_uses_the_checkpoint_at_once_gets_it_at_once():
    with pytest.warns(UserWarning, match="async_save is off, since AddsAFile._save_checkpoint"):
        trainer_for({**IN_BACKGROUND, "max_steps": 1}, cls=AddsAFile).train()
    assert Path("out/checkpoint-1/notes.txt").exists()


def test_a_subclass_that_only_prepares_keeps_the_background(disk):
    settings = {**IN_BACKGROUND, "max_steps": 2}
    trainer_for(settings, cls=PreparesFirst, callbacks=[At("on_step_end", 2, disk.set)]).train()
    assert checkpoints() == ["README.md", "checkpoint-1", "checkpoint-2"]


def test_a_hand_written_loop_saves_a_snapshot(disk):
    runtime = anychip.Runtime(**IN_BACKGROUND)
    model = runtime.prepare(CLASSIFY.model("bert"))
    runtime.save("saved", model, extra=(extra := {"step": 1}))
    extra["step"] = 2
    torch.nn.init.zeros_(model.classifier.weight)
    assert not Path("saved").exists()
    disk.set()
    assert runtime.load("saved", model) == {"step": 1}
    assert_same_weights(model, CLASSIFY.model("bert"), 0)


SAVE_AND_EXIT = """
import resource, signal, sys, transformers, anychip
config = transformers.GPT2Config(n_embd=16, n_head=1, n_layer=1)
runtime = anychip.Runtime(async_save=True)
model = runtime.prepare(transformers.GPT2Model(config))
if sys.argv[1] == "signal":
    with runtime.catch_signals():
        runtime.save("out", model, step=1)
        signal.raise_signal(signal.SIGTERM)
if sys.argv[1] == "full disk":
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
runtime.save("out", model, step=1)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "status"), [("plain", 0), ("signal", -signal.SIGTERM), ("full disk", 1)])
def test_a_script_that_does_not_wait_ends_with_its_checkpoint_or_an_error(ending, status):
    ended = python("-B", "-c", SAVE_AND_EXIT, ending, check=False)
    has_failed, saved = status == 1, [path.parent.name for path in Path("out").glob("*/anychip.json")]
    assert (ended.returncode, "anychip: cannot write" in ended.stderr) == (status, has_failed)
    assert saved == ([] if has_failed else ["checkpoint-1"])
