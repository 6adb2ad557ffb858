"""Runs that need a process of their own: on XLA's CPU device, on a stand-in, and on any real hardware."""

import json

import pytest
import torch

from plugins import ON_XLA, journey, require_torch_xla
from support import ROOT
from support.plugins import python

UNCHOSEN = {"ANYCHIP_BACKEND": None, "PYTHONPATH": ROOT / "tests"}
#: Neuron turns functionalization off. The conformance kit and `tests/distributed` run with it on, as a TPU does.
AS_ON_NEURON = {**ON_XLA, "XLA_DISABLE_FUNCTIONALIZATION": "1"}
QUICK_COMPILER = {"XLA_FLAGS": "--xla_backend_optimization_level=0"}


def report_of(*module, **environment):
    return json.loads(python("-m", *module, **{**environment, **UNCHOSEN}).stdout.splitlines()[-1])


def test_on_xlas_cpu_device():
    require_torch_xla()
    assert report_of("plugins.on_xla", **AS_ON_NEURON, **QUICK_COMPILER)["classification"]["device"] == "xla"


def test_a_step_is_a_few_graphs_and_those_with_collectives_are_the_same_on_all_ranks():
    require_torch_xla()
    report = report_of("plugins.xla_budgets", **AS_ON_NEURON, **QUICK_COMPILER)
    for name, ranks in report.items():
        for rank in ranks:
            assert [1 <= count <= 4 for count in rank["graphs in each step"]] == [True] * 4, (name, rank)
            assert all(rank["graphs with collectives"]) == ("staged" not in name), name
            assert rank["graphs with collectives"] == ranks[0]["graphs with collectives"], name


def test_xla_after_a_backward_pass_says_what_to_do_and_that_works():
    require_torch_xla()
    code = """
import os, torch, torch_xla
from anychip import Runtime
if os.fork():
    os.wait()
    Runtime()
torch.ones(1, requires_grad=True).sum().backward()
print(Runtime().device)
"""
    done = python("-c", code, **ON_XLA)
    assert "Call anychip.Runtime() before that pass" in done.stderr
    assert done.stdout.split() == ["xla:0"]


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
