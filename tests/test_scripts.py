"""Whole scripts, in one fresh process whose Hub is a stand-in: the examples, and some that push."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import safetensors.torch

from support import ROOT
from support.files import write_model
from support.hub import stand_in_hub
from support.plugins import python

EXAMPLES = [ROOT / "examples/one_import.py", *sorted(set((ROOT / "examples/styles").glob("*.py")))]
EXAMPLES.remove(ROOT / "examples/styles/tickets.py")
RUN_ALL = """
import json, os, runpy, sys, traceback
os.chdir(sys.argv[1])
results = {}
for script in sys.argv[2:]:
    sys.path.insert(0, os.path.dirname(script))
    try:
        trainer = runpy.run_path(script, run_name="__main__")["trainer"]
        results[script] = trainer and {
            "plan": trainer.plan.to_dict(), "logs": trainer.state.log_history, "folder": trainer.args.output_dir
        }
    except Exception:
        results[script] = traceback.format_exc()
open("results.json", "w").write(json.dumps(results))
"""
PUSH = """
from support.tasks import CLASSIFY
from support.trainers import build, extended

args = extended(
    save_strategy="steps", save_steps=2, push_to_hub=True, hub_model_id="team/tiny", hub_token="hf_made_up",
    hub_private_repo=True, hub_strategy="checkpoint", hub_always_push=True, hub_revision="trial",
)
trainer = build(CLASSIFY.model("bert"), args, CLASSIFY.rows(16))
trainer.train()
trainer.push_to_hub()
"""
PUSH_RERUN = """
from support.tasks import CLASSIFY
from support.trainers import build, extended

args = extended(output_dir="twice", save_strategy="epoch", hub_model_id="team/twice", hub_token="hf_made_up")
for _ in range(2):
    trainer = build(CLASSIFY.model("bert"), args, CLASSIFY.rows(4))
    trainer.train()
trainer.push_to_hub()
"""
PUSH_LORA = """
from anychip.cli import main
from support.files import train_command

flags = ["--lora", "--push-to-hub", "--hub-model-id=team/lora", "--hub-token=hf_made_up", "--save-steps=2"]
assert main(train_command(*flags, "--max-steps=4", output="lora")) == 0
trainer = None
"""
PUSHES = {"tiny.py": PUSH, "twice.py": PUSH_RERUN, "lora.py": PUSH_LORA}


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripts")
    # A stand-in in a folder of that name, for the Hub's.
    write_model(folder / "sentence-transformers/all-MiniLM-L6-v2", num_hidden_layers=1)
    for name, script in PUSHES.items():
        (folder / name).write_text(script)
    with stand_in_hub() as hub:
        environment = {"HF_ENDPOINT": hub.address, "HF_HOME": str(folder / "home"), "HF_HUB_DISABLE_XET": "1"}
        unset = dict.fromkeys(("HF_TOKEN", "HF_HUB_OFFLINE", "HF_HUB_CACHE", "HF_DATASETS_CACHE"))
        quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1", "PYTHONPATH": str(ROOT / "tests")}
        python("-c", RUN_ALL, folder, *EXAMPLES, *map(folder.joinpath, PUSHES), **environment, **unset, **quiet)
    results = json.loads((folder / "results.json").read_text())

    def result(script):
        if isinstance(found := results[str(script)], str):
            pytest.fail(found, pytrace=False)
        return found

    return SimpleNamespace(folder=folder, hub=hub, result=result)


DECISIONS = {
    "one_import": ("rows per step", "8 per device"),
    "2022_removed_keywords": ("zero_1", "sharded_ddp"),
    "2022_own_device": ("backend", "the argument device"),
    "2023_own_loss": ("loss", "reproduces the full-batch gradient"),
    "2024_optimum_neuron": ("skip_cache_push", "not needed"),
    "today": ("pieces", "batch_rebalance"),
}


@pytest.mark.parametrize("script", EXAMPLES, ids=lambda script: script.stem)
def test_an_example_trains_with_only_its_import_changed(launch, script):
    code = script.read_text().split('"""', 2)[2]
    assert all(re.match("from anychip import ", line) for line in code.splitlines() if "anychip" in line)
    result = launch.result(script)
    topic, reason = DECISIONS[script.stem]
    assert reason in result["plan"][topic]["reason"]
    (summary,) = (entry for entry in result["logs"] if "train_loss" in entry)
    assert summary["epoch"] == 3
    assert 0 < summary["train_loss"] < 3
    assert (launch.folder / result["folder"] / "model.safetensors").exists()


def pushed(launch, name):
    """The commits of the script and the repository of that name, and the files that they leave."""
    launch.result(launch.folder / f"{name}.py")
    commits = [commit for commit in launch.hub.commits if commit["repository"] == f"team/{name}"]
    return commits, {path: content for commit in commits for path, content in commit["files"].items()}


def test_pushing_to_the_hub(launch):
    (commits, files), hub = pushed(launch, "tiny"), launch.hub
    (created,) = (each for each in hub.created if each["name"] == "tiny")
    assert created["organization"] == "team"
    assert created.get("private") or created["visibility"] == "private"
    assert hub.tokens - {None} == {"Bearer hf_made_up"}
    assert {commit["revision"] for commit in commits} == {"trial"}
    assert "Training in progress, step 2" in [commit["message"] for commit in commits]
    assert {"README.md", "config.json", "last-checkpoint/optimizer.pt"} <= files.keys()
    assert files["model.safetensors"] == Path(launch.folder, "out/checkpoint-4/model.safetensors").read_bytes()
    assert safetensors.torch.load(files["model.safetensors"])
    for commit in hub.commits:
        assert not [path for path, content in commit["files"].items() if b"hf_made_up" in content]
        assert b"anychip" not in commit["files"].get("training_args.bin", b"")


def test_no_runs_checkpoints_are_pushed_unasked(launch):
    _, files = pushed(launch, "twice")
    assert len(list(launch.folder.glob("twice/**/optimizer.pt"))) == 2
    assert "model.safetensors" in files
    assert not [path for path in files if "checkpoint" in path]


def test_the_command_pushes_the_merged_model_with_its_adapters_apart(launch):
    commits, files = pushed(launch, "lora")
    assert len(commits) == 1
    assert files["model.safetensors"] == (launch.folder / "lora/model.safetensors").read_bytes()
    assert [path for path in files if "adapter_config" in path] == ["adapter/adapter_config.json"]
