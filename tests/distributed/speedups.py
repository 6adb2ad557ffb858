"""Speed-ups in several processes, whose batches differ in length."""

import ctypes
import platform
from contextlib import contextmanager
from functools import partial
from itertools import count
from unittest import mock

import peft
import psutil
import pytest
import torch
from transformers import TrainerCallback

from anychip.checks import probe, speedup_check, speedup_timing
from anychip.contracts import DeviceMemory
from anychip.discovery import registry
from anychip.runtime.step import speedup_obstacles
from distributed import COMBINED, CONTEXT, FULL, LAYOUTS, PIPELINE, RANK, SEQUENCE, TENSOR, each
from distributed.cases import case
from distributed.full_sharding import full_weights
from support import oracle
from support.faults import fits
from support.offered_speedups import offer, slightly_wrong
from support.speedups import used
from support.tasks import CLASSIFY, COMPLETE, Stream, collate
from support.trainers import build, extended, logged

ROWS = COMPLETE.rows(17, longest=40)


@contextmanager
def forgetting_plugins():
    """The cases share a process."""
    try:
        yield
    finally:
        registry._registry.cache_clear()


def llama_with_lora(dtype=torch.float32, layers=None):
    model = COMPLETE.model("llama", num_hidden_layers=3).to(dtype)
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=2, target_modules=layers, task_type="CAUSAL_LM", init_lora_weights=False)
    return peft.get_peft_model(model, lora)


def trained_like_the_oracle(make_model, layout, rows=ROWS, **settings):
    """Two steps, of which the second has one example, so that some ranks have none."""
    model, expected = make_model(), make_model()
    trainer = build(model, extended(**layout, **{"speedups": True, "effective_batch_size": 16, **settings}), rows)
    trainer.train()
    assert logged(trainer) == pytest.approx(oracle.train(expected, rows, 16), abs=1e-5)
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(oracle.evaluate(expected, rows), abs=1e-5)
    oracle.assert_same_weights(full_weights(model), expected)
    return trainer


@case(2, **each(LAYOUTS))
def speedups_match_the_oracle(layout):
    trainer = trained_like_the_oracle(lambda: COMPLETE.model("llama" if layout == TENSOR else "gpt2"), layout)
    assert used(trainer) & used(trainer, "evaluation speed-up ") >= {"packing"}
    assert "labelled_head" in used(trainer)


@case(4, exhaustive=True, **each(COMBINED))
def speedups_match_the_oracle_in_combined_layouts(layout):
    assert "packing" in used(trained_like_the_oracle(lambda: COMPLETE.model("llama"), layout))


@case(2, exhaustive=True, **each(LAYOUTS))
def speedups_probed_on_a_slice_with_lora_and_checkpointing(layout):
    make_model = partial(llama_with_lora, layers="all-linear")
    with mock.patch.object(probe, "_LARGE_MODEL", 0):
        trainer = trained_like_the_oracle(make_model, layout, gradient_checkpointing=True)
    assert used(trainer) >= {"packing", "labelled_head", "lean_lora"}


@case(2, exhaustive=True, full=(FULL, {"packing", "labelled_head"}), tensor=(TENSOR, set()))
def speedups_in_a_sharded_and_compiled_model(layout, expected):
    torch.compiler.reset()
    trainer = trained_like_the_oracle(lambda: COMPLETE.model("llama"), layout, torch_compile_backend="eager")
    assert used(trainer) == expected


@case(2, exhaustive=True)
def speedups_in_a_fully_sharded_classifier():
    trainer = trained_like_the_oracle(lambda: CLASSIFY.model("bert"), FULL, CLASSIFY.rows(17, longest=40))
    assert used(trainer) == {"packing"}


@case(2, full=(FULL,))
@case(2, exhaustive=True, tensor=(TENSOR,))
@forgetting_plugins()
def speedups_for_sharded_half_precision_weights_are_probed_in_fp32(layout):
    offer({"wrong": slightly_wrong}, suits_sharding=True)
    offer({"released": torch.clone})
    model, expected = llama_with_lora(torch.bfloat16), llama_with_lora(torch.bfloat16)
    trainer = build(model, extended(**layout, speedups=True, effective_batch_size=8), ROWS[:16])
    trainer.train()
    assert used(trainer) == {"packing", "labelled_head", "lean_lora"}
    assert "it changed the result on a few examples" in trainer.plan["speed-up wrong"].reason
    assert trainer.plan["speed-up released"].reason == "it does not suit a sharded model"
    assert logged(trainer) == pytest.approx(oracle.train(expected, ROWS[:16], 8), rel=5e-3)


@case(2)
def a_rank_whose_batch_is_held_back_keeps_in_step_with_the_others():
    """In the second step one rank has padding that is not the probe's, and in the third it has other columns."""
    rows = COMPLETE.rows(24, longest=40)

    def irregular(examples):
        batch = collate(examples)
        if rows[8] in examples:
            batch["input_ids"][batch["attention_mask"] == 0] = 5
        if rows[23] in examples:
            batch["position_ids"] = torch.arange(batch["input_ids"].shape[1]).expand_as(batch["input_ids"])
        return batch

    model, expected = COMPLETE.model("llama"), COMPLETE.model("llama")
    args = extended(**FULL, speedups=True, max_steps=3, remove_unused_columns=False)
    (trainer := build(model, args, Stream(rows), data_collator=irregular)).train()
    assert (trainer.plan["speed-ups held back"].value, "packing" in used(trainer)) == ("1 batches", True)
    oracle.train(expected, rows, 8, shuffle=False)
    oracle.assert_same_weights(full_weights(model), expected)


@case(2, exhaustive=True, **each({"sequence": SEQUENCE, "context": CONTEXT, "pipeline": PIPELINE}))
def other_layouts_say_why_they_have_no_speedups(layout):
    trainer = build(COMPLETE.model("llama"), extended(**layout, speedups=True), ROWS[:4])
    trainer.train()
    assert trainer.plan["speedups"].value == "none"
    assert trainer.plan["speedups"].reason.startswith(list(layout)[-1].split("_")[0])


def timed(model, layout, readings, **settings):
    """Train with one speed-up whose gain is not known, and a stand-in for the clock."""
    with (
        mock.patch.object(speedup_timing, "perf_counter", readings.__next__),
        mock.patch.multiple(speedup_obstacles, _FEWEST_WEIGHTS=0, FEWEST_BATCHES=0),
        mock.patch.object(speedup_check, "_FEWEST_SAMPLES", 0),
    ):
        (trainer := build(model, extended(**layout, **settings), ROWS)).train()
    return trainer


@case(2)
@forgetting_plugins()
def the_ranks_agree_on_a_timing():
    now = [0.0]

    def readings():
        while True:
            now[0] += 1
            yield now[0]

    # It is quicker on rank 0, and slower on rank 1.
    offer({"uneven": lambda output: now.__setitem__(0, now[0] + (0.25 if RANK else -0.25))})
    plan = timed(COMPLETE.model("llama"), {}, readings()).plan
    assert plan["speed-up uneven"].value == "not used"
    assert "1,500.0 ms with them, and took 1,000.0 ms without" in plan["speed-ups timed"].reason


@case(2, backward=(True,))
@case(2, exhaustive=True, forward=(False,))
@forgetting_plugins()
def a_fully_sharded_model_survives_a_plain_pass_that_does_not_fit(in_backward):
    offer({"frugal": torch.clone}, suits_sharding=True)
    model, expected = COMPLETE.model("llama"), COMPLETE.model("llama")
    fits(model, lambda ids: len(ids) < 8 or bool(model.model.layers[0].mlp._forward_hooks), in_backward=in_backward)
    trainer = timed(model, FULL, count(0.0), per_device_train_batch_size=8)
    assert trainer.plan["speed-ups timed"].reason.endswith("ran out of memory without")
    oracle.train(expected, ROWS, 16)
    oracle.assert_same_weights(full_weights(model), expected)


class HeapTotals(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (("before", ctypes.c_size_t * 8), ("free_bytes", ctypes.c_size_t), ("after", ctypes.c_size_t))


def returns_freed_tensors():
    # However it is set, glibc first fills the gaps that earlier cases have left in the heap.
    heap_totals = ctypes.CFUNCTYPE(HeapTotals)(("mallinfo2", ctypes.CDLL(None)))
    _in_the_gaps = [torch.empty(2**18) for _ in range(heap_totals().free_bytes // 2**20)]
    # In the heap, those that stay would hold on to the memory between them.
    tensors = [torch.ones(2**18) for _ in range(200)]
    before = psutil.Process().memory_info().rss
    del tensors[::2]
    return before - psutil.Process().memory_info().rss > 50 * 2**20


@case(2, ample=(16,), short=(15,))
def full_sharding_keeps_freed_tensors_only_during_a_run_with_ample_memory(models):
    if platform.libc_ver()[0] != "glibc":
        return
    model, returned = COMPLETE.model("gpt2"), []
    room = models * 4 * model.num_parameters()

    class Watching(TrainerCallback):
        def on_train_end(self, *_, **__):
            returned.append(returns_freed_tensors())

    trainer = build(model, extended(**FULL, speedups=True), COMPLETE.rows(8), callbacks=[Watching])
    with mock.patch("anychip_cpu.allocator.host_memory", return_value=DeviceMemory(free_bytes=room, total_bytes=room)):
        trainer.train()
    assert trainer.plan["speed-up keep_memory"].value == ("used" if models == 16 else "not used")
    assert [*returned, returns_freed_tensors()] == [models < 16, True]
