"""Ranks that share the writing of a checkpoint, at once or in the background."""

from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from anychip import AnychipError, Runtime
from anychip.checkpoints import weight_parts
from distributed import FULL, RANK, SIZE, TENSOR, ZERO, each
from distributed.cases import case
from distributed.faults import SAVING, move_to
from support import oracle
from support.faults import At
from support.saving import assert_same_state, checkpoints, in_small_parts
from support.tasks import CAUSAL, CLASSIFY, collate
from support.trainers import build, extended

IN_BACKGROUND = {"async_save": True}


def weights_in(folder):
    return {name: weight for file in Path(folder).glob("*.safetensors") for name, weight in load_file(file).items()}


@case(2, tied=("gpt2", FULL), fused=("mixtral", FULL), tensor=("phi3", TENSOR))
@case(4, tensor_and_full=("llama", TENSOR | FULL))
@in_small_parts()
def the_parts_hold_what_save_pretrained_writes(family, layout):
    rows, expected = CAUSAL.rows(8), CAUSAL.model(family)
    args = extended(**layout, effective_batch_size=8, save_strategy="epoch")
    trainer = build(CAUSAL.model(family), args, rows)
    with mock.patch.object(weight_parts, "_write_part", side_effect=weight_parts._write_part) as writes:
        trainer.train()
    oracle.train(expected, rows, 8)
    if RANK == 0:
        expected.save_pretrained("expected")
    trainer.save_model("model")

    counts = trainer.runtime.collectives.all_gather_object(writes.call_count)
    assert (sum(counts), max(counts) - min(counts)) == (3, 1)
    for folder in ("out/checkpoint-1", "model"):
        torch.testing.assert_close(weights_in(folder), weights_in("expected"), rtol=0, atol=1e-5)
        oracle.assert_same_weights(type(expected).from_pretrained(folder), expected)
    assert [path.name for path in Path("model").glob("*model*")] == ["model.safetensors"]


@case(2, **each({"data": {}, "zero": ZERO, "full": FULL}), exhaustive=["data"])
@case(4, tensor_and_zero=(TENSOR | ZERO,))
@in_small_parts()
def saving_in_the_background_writes_the_same_parts_which_resume_anywhere(layout):
    def run(name, how, resume=None):
        settings = {**SAVING, "adam_epsilon": 1e-3, "effective_batch_size": 8, "output_dir": name}
        build(CAUSAL.model("gpt2"), extended(**settings, **how), CAUSAL.rows(24)).train(resume)
        return weights_in(f"{name}/checkpoint-3")

    whole = run("a", layout)
    run("b", layout | IN_BACKGROUND)
    for step in (1, 2, 3):
        assert_same_state(f"b/checkpoint-{step}", f"a/checkpoint-{step}")
    assert (len(list(Path("b/checkpoint-1").glob("optimizer*"))) > SIZE) == bool(layout)
    torch.testing.assert_close(run("c", layout, "b/checkpoint-1"), whole, rtol=0, atol=0)
    torch.testing.assert_close(run("d", {} if layout else FULL, "b/checkpoint-1"), whole, rtol=0, atol=1e-5)


@case(2, at_once=({},), in_background=(IN_BACKGROUND,))
@in_small_parts()
def a_part_that_one_rank_cannot_write_fails_the_save_for_all(how):
    write = weight_parts._write_part

    def on_a_full_disk(saver, file, state):
        if RANK == 1 and "checkpoint-2" in str(file):
            raise OSError("No space left on device")
        return write(saver, file, state)

    trainer = build(CLASSIFY.model("bert"), extended(**SAVING, **FULL, **how), CLASSIFY.rows(24))
    with (
        mock.patch.object(weight_parts, "_write_part", on_a_full_disk),
        pytest.raises(AnychipError, match="Cannot write.*checkpoint-2.*No space left"),
    ):
        trainer.train()
    trainer.runtime.collectives.barrier()
    assert checkpoints() == ["checkpoint-1"]


@case(4, at_once=({},), in_background=(IN_BACKGROUND,), exhaustive=["at_once"])
@in_small_parts()
def hosts_without_a_shared_folder_each_write_all_parts(how):
    move_to(f"host-{RANK // 2}")
    args = {**SAVING, **FULL, **how}
    whole, resumed = (build(CLASSIFY.model("bert", 0.1), extended(**args), CLASSIFY.rows(48)) for _ in "12")
    saved = []
    whole.add_callback(At("on_save", 3, lambda: saved.append(weights_in("out/checkpoint-3"))))
    whole.train()
    resumed.train("out/checkpoint-1")
    resumed.save_model("model")
    assert saved[0].keys() == whole.model.state_dict().keys()
    torch.testing.assert_close(weights_in("model"), saved[0], rtol=0, atol=0)


@case(2)
@in_small_parts()
def a_hand_written_loop_saves_its_shards_in_the_background():
    def start(seed):
        runtime, model = Runtime(**FULL, **IN_BACKGROUND), CLASSIFY.model("bert", seed=seed)
        return runtime, *runtime.prepare(model, torch.optim.AdamW(model.parameters()))

    def train(runtime, model, optimizer, steps, folder):
        for step in steps:
            batch = collate(CLASSIFY.rows(4, seed=step + 10 * RANK))
            runtime.train_step(model, optimizer, batch, oracle.own_loss)
            runtime.save(folder, model, optimizer, step=step, keep=2)
        runtime.wait_for_save()

    train(*start(0), (1, 2, 3), "whole")
    runtime, model, optimizer = start(1)
    runtime.load("whole/checkpoint-2", model, optimizer)
    train(runtime, model, optimizer, (3,), "resumed")
    assert [name for name in checkpoints("whole") if "checkpoint" in name] == ["checkpoint-2", "checkpoint-3"]
    assert_same_state("resumed/checkpoint-3", "whole/checkpoint-3")
    assert Path("whole/checkpoint-3/model.safetensors.index.json").exists()
