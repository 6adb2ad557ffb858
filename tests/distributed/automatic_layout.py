"""The layout that anychip chooses, and how well it predicts a real training."""

import gc
from contextlib import contextmanager
from unittest import mock

import peft
import pytest
import transformers

import anychip
from anychip import AnychipWarning, SettingError
from anychip.contracts import DeviceMemory
from anychip.planning.dataless import LiveBytes
from anychip_cpu.backend import CpuBackend
from distributed import RANK, SIZE
from distributed.cases import case
from distributed.layouts import saved
from support import oracle
from support.tasks import CAUSAL, COMPLETE, config
from support.trainers import build, extended, logged

WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 6, "initializer_range": 0.02}


@contextmanager
def free_memory(times_the_model):
    """A stand-in for a small device. The last rank has least, and all must go by that."""
    size = int(times_the_model * 4 * CAUSAL.model("llama", **WIDE).num_parameters()) * (1 if RANK == SIZE - 1 else 100)
    with mock.patch.object(CpuBackend, "memory", lambda _: DeviceMemory(size, size)):
        yield


def matches_the_oracle(trainer, rows, step_size):
    expected = COMPLETE.model("llama", **WIDE)
    assert logged(trainer) == pytest.approx(oracle.train(expected, rows, step_size), abs=1e-5)
    oracle.assert_same_weights(saved(trainer, expected), expected)


@case(2)
def a_model_that_does_not_fit_is_sharded():
    if RANK == 0:
        COMPLETE.model("llama", **WIDE).save_pretrained("base")
    anychip.Runtime().collectives.barrier()
    rows, args = COMPLETE.rows(12, longest=4), extended(layout="auto", activation_checkpointing=False)
    trainer = build(anychip.load_model(transformers.AutoModelForCausalLM, "base"), args, rows)
    with free_memory(2.2):
        trainer.train()
    assert trainer.runtime.request.fully_shard
    assert "data parallel needs" in trainer.plan["layout"].reason
    assert (args.fully_shard, args.effective_batch_size) == (None, None)
    matches_the_oracle(trainer, rows, 8)


@case(2, exhaustive=True)
def a_step_keeps_its_examples_when_ranks_share_them():
    rows = COMPLETE.rows(20)
    trainer = build(COMPLETE.model("llama", **WIDE), extended(layout="auto", fully_shard=False), rows)
    with free_memory(1.8):
        trainer.evaluate(rows)  # This places the model already.
        trainer.train()
    assert trainer.runtime.groups.data.size == 1
    assert not trainer.runtime.request.fully_shard
    matches_the_oracle(trainer, rows, 8)


@case(2, exhaustive=True)
def a_run_resumes_on_the_layout_that_fits_now():
    rows, settings = COMPLETE.rows(24), {"layout": "auto", "save_strategy": "steps", "save_steps": 1}
    first = build(COMPLETE.model("llama", **WIDE), extended(**settings), rows)
    first.train()
    second = build(COMPLETE.model("llama", **WIDE), extended(**settings, output_dir="again"), rows)
    with free_memory(2.0):
        second.train("out/checkpoint-1")
    assert (first.plan["layout"].value, second.plan["layout"].value) == ("data parallel", "full sharding")
    matches_the_oracle(second, rows, 8)


@case(2, exhaustive=True)
def all_ranks_learn_that_nothing_fits():
    trainer = build(COMPLETE.model("llama", **WIDE), extended(layout="auto"), COMPLETE.rows(8))
    with free_memory(0.8), pytest.raises(SettingError, match="nothing that fits.*would fit with.*of these devices"):
        trainer.train()


@case(2)
def a_backend_that_does_not_know_its_memory_keeps_the_layout():
    trainer = build(CAUSAL.model("llama"), extended(layout="auto", zero_1=True), CAUSAL.rows(8))
    with mock.patch.object(CpuBackend, "memory", lambda _: None), pytest.warns(AnychipWarning, match="changes nothing"):
        trainer.train()
    assert (trainer.plan["layout"].value, trainer.runtime.request.zero_1) == ("as given", True)


class FromTheStart(transformers.TrainerCallback):
    def __init__(self, counter):
        self._counter = counter

    def on_train_begin(self, *_, **__):
        gc.collect()
        self._counter.take_peak()


@case(2, exhaustive=True, plain=({}, 1), lora=({"lora": True, "activation_checkpointing": True}, 6))
def predictions_are_near_the_live_bytes(settings, micro_batch):
    """`benchmarks/plan_accuracy.py` covers more. With LoRA and one example, the probes would set the peak."""
    world, plan = anychip.Runtime().collectives, None
    step = {"per_device_train_batch_size": micro_batch, "effective_batch_size": 4 * micro_batch}
    if RANK == 0:
        config("llama", **WIDE).save_pretrained("model")
        plan = anychip.plan_layouts("model", devices=2, max_length=64, **step, **settings)
    layouts = world.broadcast_object(plan).layouts
    assert len(layouts) >= 4
    for layout in layouts:
        with (counter := LiveBytes()).counting():
            model = CAUSAL.model("llama", **WIDE)
            if settings:
                model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))
            args = extended(**layout.settings, optim="adamw_torch_fused", speedups=False)
            rows = [{"input_ids": [5] * 64, "attention_mask": [1] * 64, "labels": [5] * 64}] * 8 * micro_batch
            build(model, args, rows, callbacks=[FromTheStart(counter)]).train()
        assert layout.peak_bytes == pytest.approx(max(world.all_gather_object(counter.peak)), rel=0.1), layout.name
