"""What each release wrote still works. `store.py` made the files, from the runs in `runs.py`."""

import json
import pickle
import shutil
import sys
from pathlib import Path

import pytest
import transformers

import anychip
from anychip.cli import main
from release import RELEASES, runs
from support.commands import changed, read_json, results
from support.oracle import assert_same_weights
from support.trainers import logged

CHECKPOINT = f"checkpoint-{runs.SAVED_STEP}"


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def stored(request, tmp_path):
    """A copy, so that no test can write to the original."""
    return shutil.copytree(request.param, tmp_path / "stored")


def has_the_transformers_of(stored):
    """Whether the installed transformers has the major version with which the files were written."""
    then = read_json(stored, "run/anychip_run.json")["versions"]["transformers"]
    return then.partition(".")[0] == transformers.__version__.partition(".")[0]


def trained(trainer, checkpoint=None):
    trainer.train(checkpoint)
    return trainer


@pytest.mark.parametrize("name", [*runs.LAYOUTS, "lora"])
def test_a_checkpoint_resumes_to_the_weights_of_an_uninterrupted_run(stored, name):
    make_model = runs.llama_with_lora if name == "lora" else runs.llama
    uninterrupted = trained(runs.trainer(make_model()))
    resumed = trained(runs.trainer(make_model()), stored / name / CHECKPOINT)
    assert resumed.plan["resume"].value == f"step {runs.SAVED_STEP}"
    if has_the_transformers_of(stored):  # Another has other defaults.
        assert [topic for topic in resumed.plan if topic.startswith("changed ")] == []
    assert_same_weights(resumed.model, uninterrupted.model)
    assert logged(resumed) == pytest.approx(logged(uninterrupted), abs=2e-4)  # transformers 4 rounds them.


def test_a_resume_keeps_what_the_probes_found_and_the_size_that_fits(stored):
    checkpoint = stored / "probed" / CHECKPOINT
    manifest = read_json(checkpoint, "anychip.json")
    used = [name for name, refusal in manifest["speedups"]["refusals"].items() if refusal is None]
    assert used
    # Without auto_find_batch_size, only the stored size keeps this model from running out of memory.
    model, seen = runs.llama_on_a_small_device(), []
    model.register_forward_hook(lambda _, __, keywords, ___: seen.extend(keywords["input_ids"]), with_kwargs=True)
    resumed = trained(runs.trainer(model, **runs.PROBED), checkpoint)
    assert_same_weights(model, trained(runs.trainer(runs.llama())).model)
    assert {resumed.plan[f"speed-up {name}"].value for name in used} == {"used"}
    assert len(seen) == len(runs.examples()), "The remaining steps hold one epoch's examples. A probe adds more."


def test_the_command_finds_each_checkpoint_complete(stored, capsys):
    for manifest in stored.rglob("anychip.json"):
        assert main(["checkpoints", str(manifest.parent), "--json"]) == 0
        assert [report["whole"] for report in json.loads(capsys.readouterr().out)] == [True]


def test_the_checkpoint_of_a_hand_written_loop_resumes(stored):
    uninterrupted, resumed = runs.Loop().train(runs.STEPS), runs.Loop()
    assert resumed.runtime.load(stored / "loop", resumed.model, resumed.optimizer, resumed.scheduler) == runs.EXTRA
    assert_same_weights(resumed.train(runs.STEPS - runs.SAVED_STEP).model, uninterrupted.model)


@pytest.mark.usefixtures("undrawn")
def test_a_run_record_repeats_the_run(stored):
    runs.write_command_inputs()
    assert main(["train", "--from-run", str(stored / "run"), "--output-dir=repeat"]) == 0
    assert main([*runs.COMMAND, "--output-dir=direct"]) == 0
    assert changed("repeat", "direct") == []
    for metric in ("train_loss", "eval_loss", "eval_accuracy"):
        assert results("repeat")[metric] == pytest.approx(results(stored / "run")[metric], abs=1e-5)


@pytest.fixture
def generated_plugin(stored, monkeypatch):
    """Install the stored plugin as pip would, with the entry point in its pyproject.toml."""
    folder = stored / "plugin"
    for file in list(folder.rglob("*.txt")):
        file.rename(file.with_suffix(""))
    entry_point = (folder / "pyproject.toml").read_text().split("[project.entry-points.anychip]\n")[1].splitlines()[0]
    info = folder / "anychip_acme-0.1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: anychip-acme\nVersion: 0.1.0\n")
    (info / "entry_points.txt").write_text("[anychip]\n" + entry_point.replace('"', ""))
    monkeypatch.syspath_prepend(folder)
    yield
    for module in ("anychip_acme", "anychip_acme.backend"):
        sys.modules.pop(module, None)


@pytest.mark.usefixtures("generated_plugin")
def test_a_generated_plugin_loads_and_trains():
    (found,) = (backend for backend in anychip.backends() if backend.name == "acme")
    assert (found.available, found.distribution) == (True, "anychip-acme")
    trainer = trained(runs.trainer(runs.llama(), backend="acme"))
    assert type(trainer.runtime.backend).__name__ == "AcmeBackend"
    assert trainer.plan["verification"].value == "passed"
    assert_same_weights(trainer.model, trained(runs.trainer(runs.llama(), backend="cpu")).model)


class ArgumentsUnpickler(pickle.Unpickler):
    """Loads only what pickled arguments are made of. The names of anychip's here can never move."""

    ALLOWED = frozenset(
        {
            "anychip.trainer.adapting._blank",
            "anychip.trainer.training_arguments.TrainingArguments",
            "accelerate.utils.dataclasses.DistributedType",
            "torch.device",
            "transformers.trainer_pt_utils.AcceleratorConfig",
            "transformers.trainer_utils.HubStrategy",
            "transformers.trainer_utils.IntervalStrategy",
            "transformers.trainer_utils.SaveStrategy",
            "transformers.trainer_utils.SchedulerType",
            "transformers.training_args.OptimizerNames",
            "transformers.training_args_seq2seq.Seq2SeqTrainingArguments",
            "types.SimpleNamespace",
        }
    )

    def find_class(self, module, name):
        if f"{module}.{name}" not in self.ALLOWED:
            raise pickle.UnpicklingError(f"{module}.{name} is not allowed.")
        return super().find_class(module, name)


@pytest.mark.parametrize("name", runs.PICKLED)
def test_pickled_arguments_load_and_train(stored, name):
    cls, keywords = runs.PICKLED[name]
    with Path(stored, "arguments", f"{name}.pickle").open("rb") as file:
        args = ArgumentsUnpickler(file).load()
    assert type(args) is cls
    assert {keyword: getattr(args, keyword) for keyword in keywords} == keywords
    if not has_the_transformers_of(stored):
        pytest.skip("They load, but the stock Trainer cannot use arguments that another transformers pickled.")
    assert_same_weights(trained(runs.trainer(runs.llama(), args)).model, trained(runs.trainer(runs.llama())).model)
