"""Runs that need a process of their own: on XLA's CPU device, on a stand-in, and on any real hardware."""

import json

import pytest
import torch

from plugins import ON_XLA, journey, require_torch_xla
from support import ROOT
from support.plugins import python

UNCHOSEN = {"ANYCHIP_BACKEND": None, "PYTHONPATH": ROOT / "tests"}


def report_of(*module, **environment):
    return json.loads(python("-m", *module, **{**environment, **UNCHOSEN}).stdout.splitlines()[-1])


def test_on_xlas_cpu_device():
    require_torch_xla()
    assert report_of("plugins.on_xla", **ON_XLA)["classification"]["device"] == "xla"


def test_xla_after_a_backward_pass_says_what_to_do():
    require_torch_xla()
    code = "import torch, anychip; torch.ones(1, requires_grad=True).sum().backward(); anychip.Runtime('xla')"
    assert "Put `import torch_xla` at the top" in python("-c", code, check=False, **ON_XLA).stderr


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.13", reason="a device in pure Python needs a newer torch")
def test_native_neuron_on_its_stand_in():
    assert "classification" in report_of("plugins.on_neuron_stand_in")


@pytest.mark.parametrize("backend", ["cuda", "mps", "neuron"])
def test_on_real_hardware(backend):
    found = {info["name"]: info for info in json.loads(python("-m", "anychip", "backends", "--json").stdout)}
    if not found[backend]["available"]:
        pytest.skip(found[backend]["reason"])
    journey.assert_like_the_cpu(report_of("plugins.journey", backend, USE_TORCH_XLA=None))
    if backend != "mps":
        two = ["torch.distributed.run", "--standalone", "--nproc-per-node=2", "-m", "plugins.layouts_on_hardware"]
        count = python("-c", "import torch; print(torch.cuda.device_count())").stdout if backend == "cuda" else "2"
        if int(count) >= 2:
            python("-m", *two, **{**UNCHOSEN, "ANYCHIP_BACKEND": backend, "USE_TORCH_XLA": None})
