"""docs/moving-a-run.md from the top, with a tiny stand-in for its model and ranks on the CPU for its hardware."""

import re
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

from anychip.cli import main
from support import ROOT
from support.commands import read_json, results
from support.manual import (
    anychip_words,
    blocks_of,
    commands_in,
    lay_out_a_clone,
    press_ctrl_c_during,
    write_named_file,
)
from support.plugins import python

PAGE = ROOT / "docs/moving-a-run.md"
START, PLANS, ON_GPUS, ON_TRAINIUM = (text for _, text in blocks_of(PAGE, "sh"))
NEEDS_XLA = pytest.mark.skipif(not find_spec("torch_xla"), reason="torch-xla is not installed")


@pytest.fixture(autouse=True)
def laptop(isolated, undrawn, monkeypatch):
    Path("laptop").mkdir()
    monkeypatch.chdir("laptop")
    lay_out_a_clone()
    [(_, config)] = blocks_of(PAGE, "yaml")
    write_named_file(config)


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize("command", commands_in(PLANS))
def test_the_plan_chooses_data_parallel(command, capsys):
    assert main(anychip_words(command)) == 0
    assert "Choose data parallel" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "stand_in", "ranks"),
    [
        pytest.param(ON_GPUS, "cpu", 1, id="one-rank"),
        pytest.param(ON_GPUS, "cpu", 2, id="gpus", marks=[pytest.mark.slow, pytest.mark.exhaustive]),
        pytest.param(ON_TRAINIUM, "xla", 2, id="trainium", marks=[NEEDS_XLA, pytest.mark.exhaustive]),
    ],
)
def test_the_moved_run_ends_like_one_that_stayed(command, stand_in, ranks, monkeypatch):
    press_ctrl_c_during(START, step=3)
    shutil.copytree(".", "../host")
    assert main(anychip_words(START)) == 0
    stayed = results("runs/moved")["eval_loss"]

    monkeypatch.chdir("../host")
    shutil.rmtree("../laptop")
    words = anychip_words(re.sub(r"--backend \w+ --nproc \d+", f"--backend {stand_in} --nproc {ranks}", command))
    if ranks == 1:
        assert main(words) == 0
    else:
        python("-m", "anychip", *words, PJRT_DEVICE="CPU", ANYCHIP_BACKEND=None)
    record = read_json("runs/moved/anychip_run.json")
    assert (record["layout"]["backend"], record["layout"]["processes"]) == (stand_in, ranks)
    assert "checkpoint-3" in str(record["plan"])
    assert results("runs/moved")["eval_loss"] == pytest.approx(stayed, abs=1e-4)
