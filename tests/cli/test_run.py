"""`anychip run`, in processes of its own, since it changes transformers' classes for good."""

import inspect
import json
import re
import shlex
import signal
from pathlib import Path

import pytest

import anychip
from anychip.cli import main
from anychip.recipes.settings.job import flag
from support import ROOT, oracle
from support.plugins import python
from support.tasks import CLASSIFY
from support.trainers import LIKE_THE_ORACLE

NO_TRAINER = "never built a transformers Trainer"
REPORT = """
import json, os, sys, neighbour
chosen = {name: value for name, value in os.environ.items() if name.startswith("ANYCHIP_")}
print(json.dumps([__name__, __file__, sys.argv, sys.path[0], "torch" in sys.modules]), json.dumps(chosen), sep="\\n")
"""


def run(*words, check=True, **environment):
    return python("-m", "anychip", "run", *words, check=check, **environment)


@pytest.mark.parametrize("command", [["jobs/job.py"], ["-m", "jobs.job"]])
def test_a_script_sees_what_python_would_show_it(command):
    Path("jobs").mkdir()
    Path("jobs/job.py").write_text(REPORT)
    Path("neighbour.py" if "-m" in command else "jobs/neighbour.py").touch()
    command = [*command, "--nproc", "2", "--", "-h", "two words"]
    done = run("--precision", "bf16", "--no-fully-shard", "--verify", "auto", "--speedups=0", "--zero-1", *command)
    seen, chosen = map(json.loads, done.stdout.splitlines())
    assert seen == json.loads(python(*command).stdout.splitlines()[0])
    expected = {"PRECISION": "bf16", "FULLY_SHARD": "False", "VERIFY": "auto", "SPEEDUPS": "0", "ZERO_1": "True"}
    assert chosen == {f"ANYCHIP_{name}": value for name, value in {"BACKEND": "cpu", **expected}.items()}
    assert NO_TRAINER in done.stderr


@pytest.mark.parametrize(
    ("code", "status", "said"),
    [
        ("raise SystemExit(7)", 7, NO_TRAINER),
        ("1 / 0", 1, "ZeroDivisionError"),
        ("import signal; signal.raise_signal(signal.SIGTERM)", -signal.SIGTERM, ""),
    ],
)
def test_the_scripts_ending_is_the_commands(code, status, said):
    Path("job.py").write_text(code)
    done = run("job.py", check=False)
    assert (done.returncode, said in done.stderr) == (status, True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Name a script"),
        (["missing.py"], "There is no script missing.py"),
        (["-m", "missing.job"], "There is no module missing.job"),
        (["--presision", "bf16", "job.py"], "Did you mean '--precision'"),
        (["--backend", "--zero-1", "job.py"], "--backend needs a value"),
        (["--tensor-parallel-size=half", "job.py"], "--tensor-parallel-size is 'half'"),
        (["--nproc=0", "job.py"], "--nproc is '0'"),
    ],
)
def test_bad_input_is_one_message(words, message, capsys, monkeypatch):
    monkeypatch.syspath_prepend("replaced-by-the-command")
    assert main(["run", *words]) == 2
    assert message in capsys.readouterr().err


def test_the_help_and_the_docs_have_each_of_runtimes_keywords(capsys):
    assert main(["run", "--help"]) == 0
    for text in (capsys.readouterr().out, (ROOT / "docs/migration.md").read_text()):
        assert [name for name in inspect.signature(anychip.Runtime).parameters if flag(name) not in text] == []


@pytest.mark.slow
def test_the_docs_command_starts_ranks_and_passes_on_how_one_ends():
    Path("train.py").write_text("""
import os, signal, sys, time
if os.environ["RANK"] == "1":
    print(os.environ["WORLD_SIZE"], os.environ["ANYCHIP_ZERO_1"], *sys.argv, flush=True)
    signal.raise_signal(signal.SIGKILL)
time.sleep(60)
""")
    line = re.search("^anychip run (--nproc.*)", (ROOT / "docs/migration.md").read_text(), re.MULTILINE)[1]
    done = run(*shlex.split(line), "--", "-h", check=False)
    assert (done.returncode, done.stdout) == (137, "2 True train.py --output_dir out -- -h\n")
    assert "Rank 1 was ended by SIGKILL" in done.stderr


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_script_with_its_own_classes_and_spawned_workers_equals_the_oracle():
    settings = {**LIKE_THE_ORACLE, "gradient_accumulation_steps": 2, "dataloader_num_workers": 1, "bf16": True}
    flags = [f"--{name}={value}" for name, value in settings.items()]
    done = run("--precision=fp32", ROOT / "tests/cli/unedited_script.py", *flags, PYTHONPATH=ROOT / "tests")
    expected = CLASSIFY.model("bert")
    oracle.train(expected, CLASSIFY.rows(13), 8, loss_of=lambda model, batch: 2 * oracle.own_loss(model, batch))
    oracle.assert_same_weights(type(expected).from_pretrained("out"), expected)
    assert "--precision" in done.stdout.splitlines()[-1]
    assert "asks for 'bf16', but --precision wins" in done.stderr
    assert NO_TRAINER not in done.stderr


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_script_has_a_process_group_once_it_has_its_arguments():
    Path("job.py").write_text(
        "import torch, transformers\n"
        "transformers.TrainingArguments('out')\n"
        "torch.distributed.all_reduce(total := torch.ones(()))\n"
        "print(f'{total:.0f} ranks')\n"
    )
    assert run("--nproc", "2", "job.py").stdout.count("2 ranks") == 2
