"""Runs the native Neuron backend on its stand-in device. It prints what it measured, as JSON."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import anychip
from anychip.testing.checks import CheckJob, Skip, numerics
from anychip_neuron import machine
from plugins import journey, stand_in
from plugins.machines import empty_package, trainium
from support.tasks import CLASSIFY
from support.trainers import build, extended


def chosen_automatically_and_configured():
    os.environ["NEURON_CC_FLAGS"] = "--verbose=info"
    options = {"compiler_flags": "-O1", "cache_dir": "graphs", "logical_core_size": 2}
    runtime = anychip.Runtime(precision="auto", backend_options=options)
    assert (runtime.backend.name, str(runtime.device), runtime.precision) == ("neuron", "neuron:0", "bf16")
    assert os.environ["NEURON_CC_FLAGS"] == "--verbose=info -O1 --auto-cast=none --logical-nc-config=2"
    assert (os.environ["TORCH_NEURONX_NEFF_CACHE_DIR"], runtime.plan["cores"].value) == ("graphs", "1 of 64")
    assert runtime.backend.is_out_of_memory(RuntimeError("Execution failed: NRT_RESOURCE"))
    with pytest.raises(RuntimeError, match="both neuron and the CPU"):
        torch.ones(2, device=runtime.device) + torch.ones(2)


def classification():
    report = journey.compare("neuron")
    journey.assert_like_the_cpu(report)
    assert (report["device"], report["plan"]["padding"]["value"]) == ("neuron", "lengths and rows")
    assert report["plan"]["verification"]["value"] == "passed"


def reported_hazards_are_refused():
    for model in (CLASSIFY.model("bert", 0.1), CLASSIFY.model("llama", attention_dropout=0.1)):
        trainer = build(model, extended(gradient_checkpointing=True), CLASSIFY.rows(4))
        with pytest.raises(anychip.AnychipError, match="activation checkpointing with dropout"):
            trainer.train()
    with pytest.raises(Skip, match="it refuses this"):
        numerics.recomputation(CheckJob("neuron", "", Path()))


def a_compile_only_run_saves_nothing():
    with mock.patch.dict(os.environ, TORCH_NEURONX_COMPILE_ONLY="1"):
        trainer, _ = journey.run("neuron", "compiled", max_steps=2, save_steps=1, eval_strategy="steps", eval_steps=1)
    assert (trainer.state.global_step, trainer.state.log_history, list(Path("compiled").iterdir())) == (2, [], [])


if __name__ == "__main__":
    stand_in.install("neuron")
    stand_in.state.reseeds_the_host = True
    sys.modules["torch_neuronx"] = empty_package("torch_neuronx")
    machine.ROOT = trainium(Path("machine"), "trn2.48xlarge", 16)
    machine.version_of = {"torch-neuronx": "2.14.0"}.get
    cases = [
        chosen_automatically_and_configured,
        classification,
        reported_hazards_are_refused,
        a_compile_only_run_saves_nothing,
    ]
    print(json.dumps({case.__name__: case() for case in cases}))
