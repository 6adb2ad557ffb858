"""`anychip conformance --report`: the command, its file, and the table that is made from such files."""

import json
import os
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from anychip.cli import main
from anychip.cli.redaction import anonymous
from anychip.testing.catalogue import CHECKS, REPORT_CHECKS
from anychip.testing.workers import Reply, Workers
from support import ROOT
from support.plugins import install, python

GENERATOR = runpy.run_path(str(ROOT / "docs/generate_reports_table.py"))
# The checks run in the command's own process, so that what is hidden from it is hidden from them.
BARE_MACHINE = """
import os, socket, sys, tempfile
sys.modules.update(datasets=None, matplotlib=None)
attempts = []

def refuse(*arguments, **_):
    attempts.append(arguments)
    raise OSError("there is no network")

socket.socket.connect = socket.getaddrinfo = refuse

from anychip.cli import main
from anychip.testing import evidence, worker, workers

# This process stands in for the workers, which start with these. The Hub's client reads them when it is imported.
os.environ.update(evidence._variables())

from anychip.testing.checks import multi_rank, race, training

race._TURN_SECONDS = race._RACE_SECONDS = 0
race._product_speed = lambda runtime: 1.0

def ask(pool, *request):
    assert pool._variables == evidence._variables()
    reply = workers.Reply(**worker._answer(*request, tempfile.mkdtemp(dir=".")))
    reply.data.update({check: cases[-1:] for check, cases in reply.data.items()})  # One case of each is enough.
    return reply

workers.Workers.ask = ask
status = main(sys.argv[1:])
assert not attempts, attempts
sys.exit(status)
"""


def read(path="report.json"):
    return json.loads(Path(path).read_text())


@pytest.mark.slow
def test_every_job_and_the_race_run_without_the_network_datasets_or_matplotlib():
    only = [f"--only={name}" for name in REPORT_CHECKS]
    python("-c", BARE_MACHINE, "conformance", "cpu", "--report=new/report.json", "--nproc=1", *only)
    report = read("new/report.json")
    assert (report["format"], report["backend"], report["complete"], report["passed"]) == (1, "cpu", True, True)
    assert {"python", "anychip", "torch", "transformers"} <= report["versions"].keys()
    passed = {}
    for result in report["results"]:
        if result["status"] == "passed" and result["check"] in REPORT_CHECKS:
            passed.setdefault(result["check"], {})[result["case"]] = result["figures"]
    assert {name: list(cases) for name, cases in passed.items()} == {
        "hardware": [""],
        **{f"{job}-job": ["fp16"] for job in ("training", "evaluation", "resume", "lora", "speedups")},
        "bf16-weights-job": ["bf16"],
        "race": ["llama"],
    }
    assert passed["hardware"][""]["name"]
    stock, own = (passed["race"]["llama"]["trainers"][name] for name in ("stock", "anychip"))
    assert own["ratio"] == pytest.approx(sum(stock["step_seconds"]) / sum(own["step_seconds"]))
    assert own["loss"] == pytest.approx(stock["loss"], rel=1e-3)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_run_that_is_killed_keeps_its_results_and_they_name_no_place(tmp_path):
    source = """
        import os, pathlib, platform, time, anychip
        from anychip.contracts import Availability, BackendSpec

        def probe():
            return Availability(True, f"On {platform.node()} in {os.getcwd()} with {os.environ['HF_TOKEN']}")

        def create(context):
            pathlib.Path("hanging").touch()
            time.sleep(600)

        @anychip.hookimpl
        def anychip_backends():
            return [BackendSpec(name="stuck", priority=-1, probe=probe, create=create)]
    """
    install(tmp_path, "stuck", source)
    variables = {**os.environ, "PYTHONPATH": str(tmp_path), "TMPDIR": str(tmp_path), "HF_TOKEN": "a-made-up-value"}
    words = [sys.executable, "-m", "anychip", "conformance", "stuck", "--report=report.json"]
    with subprocess.Popen(words, env=variables) as command:
        while not Path("hanging").exists():
            assert command.poll() is None
            time.sleep(0.05)
        for process in (command, *psutil.Process(command.pid).children()):
            process.kill()
    assert command.returncode == -signal.SIGKILL
    report = read()
    assert (report["complete"], report["passed"], report["versions"]["anychip-stuck"]) == (False, False, "1.0")
    assert [(each["check"], each["detail"]) for each in report["results"]] == [
        ("probe", "On <hidden> in <hidden> with <hidden>")
    ]
    assert "| Unknown, " in GENERATOR["table"](tmp_path)
    assert "| 1 passed, **cut short** | None | Not measured |" in GENERATOR["table"](tmp_path)


@pytest.fixture
def made_up(monkeypatch):
    """Made-up replies stand in for the workers, on a machine with `devices`. Returns what they were told to do."""

    def with_machine(devices=1, failing=()):
        told = []

        def ask(workers, function, backend, case=""):
            name = function.partition(":")[2].replace("_", "-")
            told.append((name, workers.size))
            if name in failing or (name, case) in failing:
                return Reply("failed", "it broke")
            ratios = {"stock": {"ratio": 1}, "anychip": {"ratio": 1.234}, "speedups=True": {"ratio": 2}}
            declared = {
                "start": {"collectives": [""]},
                "hardware": {"training-job": ["fp32", "bf16"], "two-rank-job": ["fp32"], "race": ["bert"]},
            }
            figures = {
                "hardware": {"name": "Card", "count": devices, "plan": {}, "precisions": {"bf16": "emulated"}},
                "race": {"weights": 3e6, "trainers": ratios},
            }
            return Reply("passed", "fine", declared.get(name, {}), figures.get(name, {}))

        monkeypatch.setattr(Workers, "ask", ask)
        monkeypatch.setattr(Workers, "replace", lambda _: told.append("new processes"))
        return told

    return with_machine


@pytest.mark.parametrize(
    ("devices", "flags", "ranks"), [(1, [], []), (8, [], [2]), (None, [], [2]), (8, ["--nproc=4"], [4])]
)
def test_the_ranks_follow_the_count_of_devices(made_up, devices, flags, ranks):
    told = made_up(devices)
    assert main(["conformance", "cpu", "--report=report.json", *flags]) == 0
    assert [size for name, size in told if name == "two-rank-job"] == ranks
    assert {result["check"] for result in read()["results"]} == {*CHECKS, *REPORT_CHECKS}


def test_without_a_report_only_the_kit_runs(made_up, capsys):
    told = made_up()
    assert main(["conformance", "cpu", "--json"]) == 0
    assert (told[-1], REPORT_CHECKS.keys() & dict(told)) == (("collectives", 2), set())
    assert json.loads(capsys.readouterr().out)["results"][0].keys() == {"check", "case", "status", "detail"}


def test_after_a_failure_the_rest_runs_in_new_processes_and_the_table_shows_it(made_up, tmp_path):
    told = made_up(devices=2, failing=[("training-job", "bf16")])
    assert main(["conformance", "cpu", "--report=report.json"]) == 1
    after = told[told.index("new processes") + 1 :]
    assert after == [("out-of-memory", 1), ("race", 1), ("collectives", 2), ("two-rank-job", 2)]
    assert (read()["complete"], read()["passed"]) == (True, False)
    _, _, device, _, outcome, precisions, speed, *_ = GENERATOR["table"](tmp_path).splitlines()[2].split("|")
    assert device.startswith(" 2 x Card, ") and device.endswith("; bf16 emulated ")
    assert outcome.endswith("**failed: training-job bf16** ")
    assert (precisions, speed) == (" fp32; several ranks too ", " bert of 3.0M: 1.23 (2.00 with `speedups=True`) ")


@pytest.mark.parametrize("check", ["start", "hardware"])
def test_jobs_that_could_not_be_listed_are_not_called_undeclared(made_up, check):
    made_up(failing=[check])
    assert main(["conformance", "cpu", "--report=report.json"]) == 1
    assert {each["detail"] for each in read()["results"] if "-job" in each["check"]} == {f"needs {check} to pass"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["cpy", "--report=old.json"], "Did you mean 'cpu'"),
        (["cpu", "--report=old.json", "--only=rase"], "Did you mean 'race'"),
        (["cpu", "--report=old.json", "--nproc=0"], "1, or an even number"),
        (["cpu", "--only=race"], "Add --report FILE"),
        (["cpu", "--report=."], "not a file"),
        (["cpu", "--report=old.json/report.json"], "cannot be written"),
    ],
)
def test_bad_input_is_refused_before_anything_runs_or_is_overwritten(made_up, capsys, words, message):
    told = made_up()
    Path("old.json").write_text("old")
    assert main(["conformance", *words]) == 2
    assert message in capsys.readouterr().err
    assert (told, Path("old.json").read_text()) == ([], "old")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("No such file: '/mnt/team/x.so' (a.py, line 3)", "No such file: '<hidden>' (a.py, line 3)"),
        (f"--cache_dir={Path.home()}/cache -O1", "--cache_dir=<hidden> -O1"),
        (r"in C:\Users\me\x.dll or \\server\share", "in <hidden> or <hidden>"),
        ("cache s3://bucket/team", "cache <hidden>"),
        ("Box-7.lab.example is at 192.0.2.1:29500, [2001:db8::1]", "<hidden> is at <hidden>:29500, [<hidden>]"),
        ("bf16/gpu on cuda:0, 1 / 2, aten::add, c10::Error, 2.9.0.2.13", None),
        ("Intel(R) Xeon(R) @ 2.00GHz, NVIDIA A100-SXM4-80GB", None),
    ],
)
def test_what_a_report_hides(monkeypatch, text, expected):
    monkeypatch.setattr("platform.node", lambda: "box-7.lab.example")
    assert anonymous({"plan": [text]}) == {"plan": [expected or text]}


def test_the_table_of_reports_is_current():
    page = (ROOT / "docs/backends.md").read_text(encoding="utf-8")
    assert GENERATOR["table"]() in page and page == GENERATOR["page"](), "Run docs/generate_reports_table.py."


def test_a_partial_report_is_refused_for_the_table(made_up, tmp_path):
    made_up()
    main(["conformance", "cpu", "--report=report.json", "--only=race"])
    with pytest.raises(ValueError, match="without --only"):
        GENERATOR["table"](tmp_path)
