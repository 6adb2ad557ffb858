import json
import os
import re
import resource
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers

from anychip.arguments.reading import REFUSED
from anychip.cli import main
from anychip.recipes.recipe_run import Run
from anychip.recipes.recipe_trainer import RecipeTrainer
from anychip.recipes.refusals import Watcher
from anychip.recipes.settings.job import Job, flag, shown_flag
from support import ROOT
from support.files import WORDS, train_command


def test_train_gives_a_folder_that_a_pipeline_loads(capsys):
    flags = ["--num-train-epochs", "25", "--learning_rate=1e-2", "--warmup-ratio", "0.1"]
    assert main(train_command(*flags)) == 0
    results = json.loads(Path("out/all_results.json").read_text())
    assert (results["eval_accuracy"], results["eval_f1"], results["epoch"]) == (1, 1, 25)
    classify = transformers.pipeline("text-classification", "out", device="cpu")
    assert [classify(words)[0]["label"] for words in WORDS.values()] == list(WORDS)
    shown = capsys.readouterr()
    assert "eval_accuracy  1.0000" in shown.out
    assert re.search(r"A step took .* s, at [\d,]+ tokens a second, and waited for data \d+% .* GiB", shown.out)
    assert "The model is in out" in shown.out
    assert "rows per step" in shown.err
    assert re.search(r"100/100 \[.*<.*step/s, loss=0\.\d+", shown.err)
    assert Path("out/curves.png").read_bytes().startswith(b"\x89PNG")


def test_a_used_folder_is_resumed_or_overwritten_only_on_request(capsys, undrawn):
    command = train_command("--max-steps", "2")
    assert [main(command), main(command)] == [0, 2]
    assert "is not empty" in capsys.readouterr().err
    assert main([*command, "--max-steps", "3", "--resume-from-checkpoint", "auto", "--max-length=9"]) == 0
    shown = capsys.readouterr().err
    assert "step 2" in shown
    assert re.findall("is resumed with (.*)", shown) == ["--max-length 9, but had None."]
    results = Path("out/train_results.json").read_text()
    assert main([*command, "--max-steps", "3", "--resume-from-checkpoint", "auto"]) == 0
    assert Path("out/train_results.json").read_text() == results

    Path("out/notes.txt").write_text("mine")
    assert main([*command, "--eval-file=", "--eval-fraction=0", "--lora", "--overwrite-output-dir"]) == 0
    assert main([*command, "--eval-file=", "--eval-fraction=0", "--overwrite-output-dir"]) == 0
    assert "has removed overwrite_output_dir" not in capsys.readouterr().err
    assert not Path("out/adapter").exists()
    assert "eval_accuracy" not in json.loads(Path("out/all_results.json").read_text())
    assert [Path("out", name).exists() for name in ("checkpoint-2", "checkpoint-3", "notes.txt")] == [True, False, True]


def test_a_model_without_a_tokenizer_is_refused(capsys):
    command = train_command()
    for file in Path("tiny").glob("*token*"):
        file.unlink()
    assert main(command) == 2
    assert "tokenizer" in capsys.readouterr().err


@pytest.mark.parametrize("flags", [["--report-to", "bogus"], ["--adam-beta1", "2"], ["--optim", "grokadamw"]])
def test_a_flag_that_another_library_refuses_is_one_message(flags, capsys):
    assert main(train_command(*flags)) == 2
    assert "anychip: error: Training could not start" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--lerning-rate=1"], "Did you mean '--learning-rate'"),
        (["--learning-rate", "fast"], "--learning-rate is 'fast'. Give a number"),
        (["--task", "poetry"], "text-classification"),
        (["--backend", "abacus"], "Available backends: cpu"),
        (["--train-file", "none.csv"], "Cannot read none.csv"),
        (["--label-column", "topics"], "Its columns are: 'message', 'topic'"),
        (["--eval-file", "other.csv"], "has the label 'new', which"),
        (["--train-file", "other.csv"], "only the label 'new'"),
        (["--model", "./nowhere"], "Cannot load the model './nowhere'"),
        (["--output-dir", "rows.csv/out"], "is a file"),
        (
            ["--load-best-model-at-end", "--eval-strategy=epoch", "--save-strategy=no"],
            "The training arguments are invalid",
        ),
        (["--metric-for-best-model", "bleu"], "Use loss, accuracy or f1"),
        (["--learning-rate", "-1"], "learning_rate is -1"),
        (["--seed", "-1"], "--seed is -1"),
        (["--text-column", "topic"], "Name two columns"),
        (["--nproc", "0"], "1 or more"),
        (["stray"], "neither a flag nor a config file"),
        (["--max-steps"], "--max-steps needs a value"),
        (["--optim", "adamm"], "Did you mean 'adam'"),
        (["--optim", "json.JSONDecoder"], "not a torch.optim.Optimizer"),
        (["--optim", "sgd", "--optim-args", "momentun=0.9"], "Did you mean 'momentum'"),
        (["--schedule", "cyclical", "--lr-scheduler-kwargs", '{"period": 4}'], "takes cycle_steps"),
        (["--prompt-column", "a", "--completion-column", "b"], "is for --task causal-lm"),
        (["--task", "causal-lm", "--label-column="], "sees the tokens that follow"),
        (["--freeze-layers", "3"], "the model has 2"),
        (["--lora-targets", "q_proj"], "It has: dense, key, query, value"),
        (["--lora", "--push-to-hub", "--hub-strategy=checkpoint", "--dry-run"], "A LoRA run is pushed once"),
        (["--prediction-loss-only", "--metric-for-best-model=f1"], "Drop --prediction-loss-only"),
        (["--eval-fraction=0.2"], "though others are given"),
        (["--model=", "--tokenizer=tiny", '--model-config={"model_type": "gpt2", "n_layers": 1}'], "mean 'n_layer'"),
        (["--max-length", "81"], "the model takes 80"),
        (["--config-overrides", '{"hidden_sise": 8}'], "Did you mean 'hidden_size'"),
        (["--eval-fraction", "0", "--eval-file=", "--eval-on-start"], "nothing to evaluate on"),
        (["--from-run", "nowhere"], "There is no anychip_run.json at nowhere"),
    ],
)
def test_bad_input_is_one_message_and_nothing_is_written(flags, message, capsys):
    Path("other.csv").write_text("message,topic\nrain,new\n")
    assert main(train_command(*flags)) == 2
    error = capsys.readouterr().err
    assert message in error
    assert "Traceback" not in error
    assert not Path("out").exists()


def test_overwriting_never_replaces_what_is_not_ours(capsys):
    command = train_command("--max-steps=1", "--overwrite-output-dir")
    Path("out").mkdir()
    Path("out/config.json").write_text("mine")
    assert main(command) == 2
    assert "config.json is not anychip's" in capsys.readouterr().err
    assert main([*command, "--output-dir=tiny"]) == 2
    assert "would delete the --model itself" in capsys.readouterr().err
    assert main([*command, "--no-overwrite-output-dir", "--resume-from-checkpoint"]) == 2
    assert "has no checkpoint to resume" in capsys.readouterr().err
    assert [(path.name, path.read_text()) for path in Path("out").iterdir()] == [("config.json", "mine")]


def test_another_folders_checkpoint_is_no_leave_to_overwrite(capsys, undrawn):
    command = train_command("--max-steps=1")
    assert [main(command), main([*command, "--output-dir=other"])] == [0, 0]
    command += ["--max-steps=2", "--resume-from-checkpoint=other/checkpoint-1"]
    assert main(command) == 2
    assert "out is not empty" in capsys.readouterr().err
    Path("out/checkpoint-1/notes.txt").write_text("mine")
    assert main([*command, "--overwrite-output-dir"]) == 2
    assert "notes.txt is not anychip's" in capsys.readouterr().err
    Path("out/checkpoint-1/notes.txt").unlink()
    assert main([*command, "--overwrite-output-dir"]) == 0
    assert [path.name for path in Path("out").glob("checkpoint-*")] == ["checkpoint-2"]


@pytest.mark.parametrize("stage", ["_load", "_merge_adapters"])
def test_a_second_command_is_kept_out_from_loading_to_saving(stage, monkeypatch, capsys, undrawn):
    command, work, others = train_command("--max-steps=1", "--overwrite-output-dir", "--lora"), getattr(Run, stage), []

    def meanwhile(*values):
        monkeypatch.setattr(Run, stage, work)
        others.append(main(command))
        work(*values)

    monkeypatch.setattr(Run, stage, meanwhile)
    assert (main(command), others) == (0, [2])
    assert "Another run is using out (" in capsys.readouterr().err
    assert list(Path("out").glob("_*")) == []


@pytest.mark.parametrize(
    ("owner", "method"), [(Watcher, "on_train_end"), (Run, "_save"), (RecipeTrainer, "save_model")]
)
def test_sigterm_after_the_last_step_waits_for_the_final_save(owner, method, monkeypatch, undrawn):
    work = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *a, **k: signal.raise_signal(signal.SIGTERM) or work(*a, **k))
    with pytest.raises(SystemExit, match="143"):
        main(train_command("--max-steps=1", "--save-strategy=no"))
    record = json.loads(Path("out/anychip_run.json").read_text())
    assert (record["status"], "model.safetensors" in record["files"]) == ("interrupted", True)


@pytest.mark.parametrize(
    ("strategy", "advice"), [("no", "there is no checkpoint"), ("epoch", "--resume-from-checkpoint auto")]
)
def test_a_full_disk_at_the_final_save_is_one_message_and_is_recorded(strategy, advice, monkeypatch, capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def let_no_file_outgrow_the_record(*_, **__):
        resource.setrlimit(resource.RLIMIT_FSIZE, (Path("out/anychip_run.json").stat().st_size, limits[1]))

    monkeypatch.setattr(Watcher, "on_train_end", let_no_file_outgrow_the_record)
    try:
        status = main(train_command("--max-steps=1", f"--save-strategy={strategy}"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 2
    assert re.search(f"error: Cannot save the model in out .*free some space.*{advice}", capsys.readouterr().err)
    assert json.loads(Path("out/anychip_run.json").read_text())["status"] == "failed"


def test_a_run_stopped_at_its_last_step_gets_its_figures_on_resuming(monkeypatch, undrawn):
    command = train_command("--max-steps=1", "--resume-from-checkpoint=auto")
    with monkeypatch.context() as patch:
        patch.setattr(Watcher, "on_step_end", lambda *_, **__: signal.raise_signal(signal.SIGINT))
        assert main(command) == 130
    assert main(command) == 0
    assert json.loads(Path("out/all_results.json").read_text())["train_loss"] == pytest.approx(1.1, abs=0.2)


def test_each_run_without_a_folder_gets_a_dated_one(monkeypatch, undrawn):
    monkeypatch.setattr("anychip.recipes.output.time", SimpleNamespace(strftime=lambda _: "2030-01-02_03-04-05"))
    command = train_command("--max-steps=1", "--output-dir=")
    assert [main(command), main([*command, "--model=none/"]), main(command)] == [0, 2, 0]
    found = sorted(path.parent.name for path in Path("runs").glob("*/model.safetensors"))
    assert found == sorted(path.name for path in Path("runs").iterdir())
    assert found == ["2030-01-02_03-04-05_tiny", "2030-01-02_03-04-05_tiny-2"]


def test_a_dry_run_shows_the_settings_and_the_plan(capsys):
    Path("run.yaml").write_text("effective_batch_size: 20\nhub_token: hf_secret\n")
    assert main(train_command("--dry-run", "run.yaml", "--per-device-train-batch-size=6")) == 0
    shown = capsys.readouterr().out
    assert re.search(r"effective_batch_size +run.yaml, line 1 +20", shown)
    assert re.search(r"rows per step +20 .*6 per device x 4 accumulated", shown)
    assert re.search(r"\nsteps +6 +2 in an epoch", shown)
    assert "hf_secret" not in shown
    assert not Path("out").exists()


def test_remote_code_runs_only_with_the_flag(capsys, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(Path("modules").absolute()))
    command = train_command("--dry-run")
    config = json.loads(Path("tiny/config.json").read_text())
    own = {"AutoConfig": "own.Config", "AutoModelForSequenceClassification": "own.Model"}
    Path("tiny/config.json").write_text(json.dumps({**config, "model_type": "own", "auto_map": own}))
    Path("tiny/own.py").write_text(
        "import transformers\nopen('ran', 'w').close()\n"
        "class Config(transformers.BertConfig):\n    model_type = 'own'\n"
        "class Model(transformers.BertForSequenceClassification):\n    config_class = Config\n"
    )
    Path("trust.yaml").write_text("trust_remote_code: true")
    assert [main(command), main([*command, "trust.yaml"]), Path("ran").exists()] == [2, 2, False]
    assert capsys.readouterr().err.count("pass --trust-remote-code") == 2
    assert [main([*command, "--trust-remote-code"]), Path("ran").exists()] == [0, True]


def test_help_names_every_flag_and_so_do_the_docs(capsys):
    assert main(["train", "--help"]) == 0
    shown, docs = capsys.readouterr().out, "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    flags = [shown_flag(name) for name in Job.__dataclass_fields__]
    assert [name for name in (*flags, "--weight-decay") if name not in shown] == []
    assert [name for name in flags if name not in docs] == []


def test_help_shows_no_private_or_refused_flag(capsys):
    assert main(["train", "--help"]) == 0
    shown = set(re.findall(r"--[\w-]+", capsys.readouterr().out))
    assert {"--backend", "--fully-shard", "--tensor-parallel-size"} <= shown
    assert shown & {*map(flag, REFUSED), "--do-predict"} == set()
    assert [name for name in shown if name.startswith("---")] == []


@pytest.mark.parametrize("words", [["backends"], ["merge", "--help"], ["run", "prints.py"]], ids=" ".join)
def test_a_closed_pipe_gives_no_traceback(words):
    Path("prints.py").write_text("print('x' * 10**5)")
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([sys.executable, "-m", "anychip", *words], stdout=writing, stderr=subprocess.PIPE, text=True)
    os.close(writing)
    assert (done.returncode, "Error" in done.stderr) == (0, False)
