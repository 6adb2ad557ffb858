"""Runs the native Neuron backend on its stand-in device. It prints what it measured, as JSON."""

import json
import os
from pathlib import Path
from unittest import mock

import pytest
import torch

import anychip
from anychip.testing.checks import CheckJob, Skip, numerics
from anychip_neuron import machine
from plugins import journey, neuron_stand_in
from plugins.machines import trainium
from support import oracle
from support.tasks import CAUSAL, CLASSIFY
from support.trainers import build, extended, logged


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


def a_language_model_with_one_read_in_each_step():
    """Without a mask the model reads nothing itself, so what is left is the loop's own, on any eager device."""
    rows = [{"input_ids": row["input_ids"], "labels": row["labels"]} for row in CAUSAL.rows(40)]
    watch, expected = journey.Watch(lambda: len(neuron_stand_in.host_reads)), CAUSAL.model("gpt2", pad_token_id=None)
    args = extended(gradient_accumulation_steps=2, logging_steps=5, max_grad_norm=1.0)
    trainer = build(CAUSAL.model("gpt2", pad_token_id=None), args, rows, callbacks=[watch])
    trainer.model.config.use_cache = True
    trainer.train()
    assert logged(trainer) == pytest.approx([sum(oracle.train(expected, rows, 8, max_norm=1.0)) / 5], abs=1e-5)
    assert [after - before for before, after in zip(watch.values[1:], watch.values[2:], strict=False)] == [1, 1, 1]


def reported_hazards_are_refused():
    trainer = build(CLASSIFY.model("bert", 0.1), extended(gradient_checkpointing=True), CLASSIFY.rows(4))
    with pytest.raises(anychip.AnychipError, match="activation checkpointing with dropout"):
        trainer.train()
    with pytest.raises(Skip, match="it refuses this"):
        numerics.recomputation(CheckJob("neuron", "", Path()))


def a_compile_only_run_saves_nothing():
    with mock.patch.dict(os.environ, TORCH_NEURONX_COMPILE_ONLY="1"):
        trainer, _ = journey.run("neuron", "compiled", max_steps=2, save_steps=1, eval_strategy="steps", eval_steps=1)
    assert (trainer.state.global_step, trainer.state.log_history, list(Path("compiled").iterdir())) == (2, [], [])


if __name__ == "__main__":
    neuron_stand_in.install()
    machine.ROOT = trainium(Path("machine"), "trn2.48xlarge", 16)
    machine.version_of = {"torch-neuronx": "2.14.0"}.get
    cases = [
        chosen_automatically_and_configured,
        classification,
        a_language_model_with_one_read_in_each_step,
        reported_hazards_are_refused,
        a_compile_only_run_saves_nothing,
    ]
    print(json.dumps({case.__name__: case() for case in cases}))
