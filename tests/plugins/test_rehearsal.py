"""Launches the rehearsal of the built-in plugins on the stand-in device."""

import pytest
import torch

from support import ROOT
from support.plugins import python

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.__version__ < "2.13", reason="a device in pure Python needs a newer torch"),
]


@pytest.mark.parametrize(
    "launcher", [[], ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]], ids=["alone", "two ranks"]
)
def test_the_rehearsal(launcher):
    done = python(*launcher, "-m", "plugins.rehearsal", ANYCHIP_BACKEND=None, PYTHONPATH=ROOT / "tests")
    assert "passed: neuron training_and_evaluation" in done.stdout
