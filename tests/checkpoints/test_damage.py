"""Saves that fail, files that change, and runs that share a folder."""

import json
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import anychip
from anychip import AnychipError
from anychip.checkpoints import folders
from anychip.cli import main
from support import ROOT
from support.faults import At
from support.oracle import assert_same_weights
from support.plugins import python
from support.saving import ROWS, SAVING, checkpoints, contents, trainer_for
from support.tasks import CLASSIFY
from support.trainers import build, plain


def zero_the_end(path):
    path.write_bytes(path.read_bytes()[:-4096] + bytes(4096))


def cut_short(path):
    path.write_bytes(path.read_bytes()[:100])


def change_a_number(path):
    path.write_text(path.read_text().replace('"rows": 8', '"rows": 9'))


@pytest.mark.parametrize(
    ("file", "spoil", "how"),
    [
        ("optimizer.pt", Path.unlink, "it is missing"),
        ("model.safetensors", cut_short, "it has 100 bytes"),
        ("model.safetensors", zero_the_end, "its checksum has changed"),
        ("anychip.json", cut_short, "JSONDecodeError"),
        ("anychip.json", change_a_number, "its checksum has changed"),
    ],
)
def test_a_damaged_checkpoint_is_passed_over_or_refused_by_name(file, spoil, how, capsys):
    whole = trainer_for({"max_steps": 2})
    whole.train()
    spoil(Path("out/checkpoint-2", file))
    named = f"checkpoint-2/{file} is damaged: {how}"
    assert main(["checkpoints", "out", "--json"]) == 1
    assert [(each["whole"], named in each["detail"]) for each in json.loads(capsys.readouterr().out)] == [
        (True, False),
        (False, True),
    ]
    with pytest.raises(AnychipError, match=named):
        trainer_for().train("out/checkpoint-2")
    resumed = trainer_for({"max_steps": 2}, seed=1)
    with pytest.warns(UserWarning, match=f"{named}.*passed over"):
        resumed.train("auto")
    assert_same_weights(resumed.model, whole.model, 0)
    assert (checkpoints(), main(["checkpoints", "out"])) == (["checkpoint-1", "checkpoint-2"], 0)


@pytest.mark.parametrize(("file", "spoil"), [("optimizer.pt", Path.unlink), ("model.safetensors", cut_short)])
def test_a_torn_checkpoint_of_the_stock_trainer_is_passed_over(file, spoil):
    stock = build(CLASSIFY.model("bert", 0.1), plain(**SAVING, max_steps=2), ROWS, transformers.Trainer)
    stock.train()
    spoil(Path("out/checkpoint-2", file))
    resumed = trainer_for({"max_steps": 2}, seed=1)
    with pytest.warns(UserWarning, match=f"checkpoint-2/{file} is damaged"):
        resumed.train(True)
    assert_same_weights(resumed.model, stock.model, 0)


def test_neither_a_newer_format_nor_only_damage_starts_afresh():
    trainer_for({"max_steps": 1}).train()
    cut_short(Path("out/checkpoint-1/optimizer.pt"))
    with (
        pytest.warns(UserWarning),
        pytest.raises(AnychipError, match="optimizer.pt is damaged.*no complete checkpoint"),
    ):
        trainer_for().train("auto")
    Path("out/checkpoint-1/anychip.json").write_text('{"format_version": 2}')
    with pytest.raises(AnychipError, match="format version 2.*Upgrade"):
        trainer_for().train("auto")


class OnAFullDisk(anychip.Trainer):
    def save_model(self, output_dir=None, _internal_call=False):
        Path(output_dir, "trainer_state.json").symlink_to("/dev/full")
        super().save_model(output_dir, _internal_call)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_leaves_the_last_checkpoint():
    trainer_for({"max_steps": 1}).train()
    before = contents("out")
    with pytest.raises(AnychipError, match="checkpoint-2.*No space left.*untouched"):
        trainer_for({"save_total_limit": 1}, cls=OnAFullDisk).train(True)
    # The system itself cuts short the optimizer's file, and then the weights' too.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for size in (40_000, 10_000):
        trainer = trainer_for({"save_total_limit": 1})
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        try:
            with pytest.raises(AnychipError, match="Cannot write.*checkpoint-2"):
                trainer.train(True)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (contents("out"), checkpoints()) == (before, ["checkpoint-1"])


def test_a_crash_while_a_checkpoint_is_replaced_loses_neither():
    trainer_for({"max_steps": 1}).train()
    Path("out/checkpoint-1").rename("out/_checkpoint-1.previous")
    shutil.copytree("out/_checkpoint-1.previous", folders.staging_path(Path("out/checkpoint-1")))
    Path("out/_checkpoint-0.deleted").mkdir()
    trainer_for({"max_steps": 1}).train(True)
    assert checkpoints() == ["checkpoint-1"]


def test_rotation_keeps_the_best_the_newest_and_other_runs():
    trainer_for({"save_steps": 100, "max_steps": 20}).train()
    scores = iter([1, 9, 2, 3, 4, 5, 6, 7])
    best = {"eval_strategy": "steps", "metric_for_best_model": "score", "load_best_model_at_end": True}
    trainer = trainer_for({**best, "save_total_limit": 1}, compute_metrics=lambda _: {"score": next(scores)})
    trainer.train()
    assert checkpoints() == ["checkpoint-2", "checkpoint-20", "checkpoint-8"]
    assert_same_weights(trainer.model, type(trainer.model).from_pretrained("out/checkpoint-2"), 0)
    again = trainer_for()
    again.train(True)
    assert again.plan["resume"].value == "step 8"


def test_the_best_model_needs_only_its_weights():
    best = {"eval_strategy": "steps", "load_best_model_at_end": True, "max_steps": 1}
    thrifty = trainer_for(best, callbacks=[At("on_save", 1, Path("out/checkpoint-1/optimizer.pt").unlink)])
    assert thrifty.train().global_step == 1
    spoil = At("on_save", 1, lambda: zero_the_end(Path("other/checkpoint-1/model.safetensors")))
    with pytest.raises(AnychipError, match="model.safetensors is damaged"):
        trainer_for({**best, "output_dir": "other"}, callbacks=[spoil]).train()


def test_a_lost_manifest_neither_goes_unsaid_nor_leads_to_another_run():
    for seed in (0, 1):
        trainer_for({"max_steps": 1}, seed).train()
    cut_short(Path("out/_rerun-2/checkpoint-1/anychip.json"))
    with pytest.raises(AnychipError, match="no complete checkpoint"):
        trainer_for().train("auto")
    Path("out/checkpoint-1/anychip.json").unlink()
    with pytest.warns(UserWarning, match="has no anychip.json"):
        trainer_for({"max_steps": 1}).train("out/checkpoint-1")


def test_a_fresh_run_leaves_another_runs_checkpoints_unless_told_to_overwrite():
    trainer_for({"max_steps": 3}).train()
    before, told = contents("out"), []
    second = trainer_for({"max_steps": 2, "save_total_limit": 1}, seed=1)
    second.add_callback(At("on_save", 2, lambda: told.append(second.args.output_dir)))
    with pytest.warns(UserWarning, match="another run's checkpoints, so this run's go to out/_rerun-2"):
        second.train()
    assert before.items() < contents("out").items()
    assert (told, second.args.output_dir) == (["out/_rerun-2"], "out")
    trainer_for({"max_steps": 3, "save_total_limit": 1}).train("auto")
    assert checkpoints("out/_rerun-2") == ["checkpoint-3"]

    third = trainer_for({"max_steps": 2, "overwrite_output_dir": True}, seed=2)
    third.train()
    assert_same_weights(third.model, type(third.model).from_pretrained("out/checkpoint-2"), 0)


HOLD = """
import pathlib, sys
from anychip.checkpoints.lock import locked
with locked(pathlib.Path("out")):
    print(flush=True)
    sys.stdin.read()
"""


def test_a_live_run_keeps_others_out_and_a_dead_one_does_not():
    Path("out").mkdir()
    with subprocess.Popen([sys.executable, "-c", HOLD], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with pytest.raises(AnychipError, match=rf"Another run is using out \(process {other.pid} "):
            trainer_for().train()
        other.send_signal(signal.SIGKILL)
    refusals = []

    def intrude():
        shutil.copytree("out", "backup")
        refusals.append(python("-c", HOLD, check=False).stderr)
        with pytest.raises(AnychipError) as refusal:
            trainer_for().train()
        refusals.append(str(refusal.value))

    trainer_for({"max_steps": 1}, callbacks=[At("on_step_end", 1, intrude)]).train()
    assert ["Another run is using out" in message for message in refusals] == [True, True]
    assert checkpoints() == ["checkpoint-1"]


FORK_AND_DIE = """
import os, pathlib, sys
from anychip.checkpoints.lock import locked
with locked(pathlib.Path("out")):
    if os.fork():
        os._exit(0)
    print(flush=True)
    sys.stdin.read()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_dead_runs_workers_do_not_keep_its_lock():
    Path("out").mkdir()
    with subprocess.Popen([sys.executable, "-c", FORK_AND_DIE], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        run.stdout.readline()
        run.wait()
        assert trainer_for({"max_steps": 1}).train().global_step == 1


def test_a_hand_written_loop_gets_the_same():
    def start():
        runtime, model = anychip.Runtime(), torch.nn.Linear(64, 64)
        return runtime, runtime.prepare(model)

    runtime, model = start()
    assert runtime.load("out", model, missing_ok=True) == {}
    for step in range(4):
        torch.nn.init.constant_(model.weight, step)
        runtime.save("out", model, extra={"step": step}, step=step, keep=2)
    zero_the_end(Path("out/checkpoint-3/model.safetensors"))
    runtime, model = start()
    with pytest.raises(AnychipError, match="checkpoint-2 belongs to another run"):
        runtime.save("out", model, step=2)
    with pytest.warns(UserWarning, match="checkpoint-3/model.safetensors is damaged"):
        assert (runtime.load("out", model), model.weight.unique().tolist()) == ({"step": 2}, [2])
    runtime.save("out", model, step=3, keep=1)
    torch.nn.init.constant_(model.bias, torch.inf)
    with pytest.raises(AnychipError, match="'bias' is not finite"):
        runtime.save("out", model, step=4, keep=1)
    assert folders.numbered(Path("out")) == [Path("out/checkpoint-3")]


@pytest.mark.slow
def test_a_slice_of_the_crash_campaign():
    assert "12 kills" in python(ROOT / "benchmarks/crash_campaign.py", "--kills=12", "--seed=1").stdout
