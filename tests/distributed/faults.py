"""A fault in one process, and checkpoints that several write."""

import json
import math
import os
import signal
from pathlib import Path

import pytest
import torch

import anychip
from anychip import AnychipError
from distributed import FULL, RANK, SIZE, TENSOR, ZERO, each
from distributed.cases import case
from support import oracle
from support.faults import At, fits
from support.tasks import CLASSIFY, COMPLETE
from support.trainers import ADAMW, build, extended, logged

FINDING = {"auto_find_batch_size": True, "per_device_train_batch_size": 8}
SAVING = {**ADAMW, "save_strategy": "steps", "save_steps": 1, "max_steps": 3}


@case(2, **each({"data": {}, "zero": ZERO}))
def one_rank_runs_out_of_memory(layout):
    rows, expected, model = COMPLETE.rows(37), COMPLETE.model("gpt2"), COMPLETE.model("gpt2")
    trainer = build(model, extended(**layout, **FINDING), rows)
    fits(model, lambda ids: RANK == 0 or trainer.state.global_step == 0 or len(ids) <= 3, in_backward=True)
    trainer.train()
    assert logged(trainer) == pytest.approx(oracle.train(expected, rows, 16), abs=1e-5)
    oracle.assert_same_weights(model, expected)
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(oracle.evaluate(expected, rows), abs=1e-5)
    assert trainer.plan["rows per training pass"].value == 2


@case(2)
def one_row_does_not_fit_on_one_rank():
    trainer = build(fits(CLASSIFY.model("bert"), lambda ids: RANK == 0), extended(**FINDING), CLASSIFY.rows(16))
    with pytest.warns(UserWarning, match="could not be probed"), pytest.raises(AnychipError, match="Even one example"):
        trainer.train()


class Gathering(anychip.Trainer):
    def compute_loss(self, model, inputs, **_):
        self.accelerator.gather(inputs["labels"])
        return model(**inputs).loss


@case(2, tensor=(TENSOR, None, "middle of a collective"), gathering=({}, Gathering, "loss communicates"))
def a_pass_that_communicates_is_not_redone(layout, cls, reason):
    model = fits(CLASSIFY.model("bert"), lambda ids: len(ids) < 8)
    with pytest.raises(AnychipError, match=f"cannot redo this pass, since .*{reason}"):
        build(model, extended(**layout, **FINDING), CLASSIFY.rows(16), cls).train()


@case(2, **each({"zero": ZERO, "full": FULL}))
def one_rank_has_a_loss_that_is_not_finite(layout):
    class Spoilt(anychip.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).loss * (math.nan if RANK and self.state.global_step == 1 else 1)

    trainer = build(CLASSIFY.model("bert"), extended(**layout, **SAVING), CLASSIFY.rows(24), Spoilt)
    assert trainer.train().metrics["skipped_steps"] == 1
    for name in ("model.safetensors", f"optimizer-{RANK}.pt"):
        first, second, third = (Path(f"out/checkpoint-{step}", name).read_bytes() for step in (1, 2, 3))
        assert first == second != third


@case(2)
def a_signal_to_one_rank_stops_all_and_each_writes_a_part_of_the_state():
    def trainer_for(**keywords):
        args = extended(**{**SAVING, **ZERO, "save_strategy": "no"})
        return build(CLASSIFY.model("bert", 0.1), args, CLASSIFY.rows(24), **keywords)

    whole, resumed = trainer_for(), trainer_for()
    whole.train()
    stopping = At("on_step_begin", 1, lambda: RANK and signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        trainer_for(callbacks=[stopping]).train()
    first, second = (torch.load(f"out/checkpoint-2/optimizer-{n}.pt", weights_only=True)["state"] for n in (0, 1))
    assert first and second and sorted([*first, *second]) == sorted(whole.optimizer.state_dict()["state"])
    resumed.train("auto")
    oracle.assert_same_weights(resumed.model, whole.model, 0)


@case(2)
def a_rank_that_cannot_write_fails_the_save_for_all():
    trainer = build(CLASSIFY.model("bert"), extended(**SAVING, **ZERO), CLASSIFY.rows(24))
    trainer.add_callback(At("on_step_end", 2, lambda: RANK and trainer.optimizer.param_groups[0].update(f=lambda: 0)))
    with pytest.raises(AnychipError, match="Cannot write.*checkpoint-2"):
        trainer.train()
    trainer.runtime.collectives.barrier()
    assert [path.name for path in Path("out").glob("*checkpoint*")] == ["checkpoint-1"]


def move_to(folder):
    Path(folder).mkdir(exist_ok=True)
    os.chdir(folder)


@case(4)
def hosts_without_a_shared_folder_each_keep_whole_checkpoints():
    move_to(f"host-{RANK // 2}")
    whole, resumed = (build(CLASSIFY.model("bert", 0.1), extended(**SAVING, **ZERO), CLASSIFY.rows(48)) for _ in "12")
    whole.train()
    assert "optimizer.pt" in json.loads(Path("out/checkpoint-3/anychip.json").read_text())["files"]
    whole.runtime.collectives.barrier()
    if RANK == SIZE - 1:
        Path("out/checkpoint-3/scheduler.pt").unlink()
    resumed.train(True)
    assert resumed.plan["resume"].value == "step 2"
    oracle.assert_same_weights(resumed.model, whole.model, 0)


@case(2)
def a_folder_that_one_hosts_processes_do_not_share_is_refused_at_the_start():
    move_to(f"rank-{RANK}")
    trainer = build(CLASSIFY.model("bert"), extended(**SAVING), CLASSIFY.rows(8))
    with pytest.raises(AnychipError, match="Only some of the ranks share out"):
        trainer.train()
    assert trainer.state.global_step == 0
