"""The check against the CPU, in every layout."""

from unittest import mock

import pytest
import torch

from anychip import AnychipError, Runtime
from anychip.checks import probe
from anychip.checks.verification import preparation
from anychip_cpu.backend import CpuBackend
from distributed import FULL, LAYOUTS, RANK, SIZE, TENSOR, each
from distributed.cases import case
from support import oracle
from support.tasks import COMPLETE, collate
from support.trainers import build, extended
from support.wrong_backends import Kernel, times


@case(2, **each(LAYOUTS), exhaustive=["zero"])
def a_checked_run_matches_the_oracle(layout):
    rows, expected = COMPLETE.rows(8), COMPLETE.model("gpt2")
    trainer = build(COMPLETE.model("gpt2"), extended(**layout, verify=True, effective_batch_size=8), rows)
    trainer.train()
    trainer.save_model()
    trainer.runtime.collectives.barrier()
    oracle.train(expected, rows, 8)
    oracle.assert_same_weights(type(expected).from_pretrained("out"), expected)
    assert trainer.plan["verification"].value == "passed"
    assert "update agrees" in trainer.plan["verification"].reason


@case(2, **each(LAYOUTS), exhaustive=["data"])
def a_checked_hand_written_loop_matches_the_oracle(layout):
    rows, model, expected = COMPLETE.rows(4), COMPLETE.model("gpt2"), COMPLETE.model("gpt2")
    runtime = Runtime(**layout, verify=True)
    model, optimizer = runtime.prepare(model, torch.optim.SGD(model.parameters(), oracle.LEARNING_RATE))
    for _ in range(2):
        runtime.backward(model(**collate(rows)).loss)
        runtime.step(optimizer)
    runtime.save("saved", model)
    oracle.train(expected, rows, 4, epochs=2, shuffle=False)
    oracle.assert_same_weights(type(expected).from_pretrained("saved"), expected)
    assert runtime.plan["verification"].value == "passed"


@case(2, full=(FULL,), tensor=(TENSOR,))
@mock.patch.object(probe, "_LARGE_MODEL", 0)
def a_sharded_model_is_probed_and_verified_on_a_slice(layout):
    rows, expected = COMPLETE.rows(8), COMPLETE.model("gpt2", n_layer=5)
    args = {**layout, "verify": True, "effective_batch_size": 8, "per_device_train_batch_size": 2}
    right, wrong = (build(COMPLETE.model("gpt2", n_layer=5), extended(**args), rows) for _ in "12")
    room = 12 * COMPLETE.model("gpt2", n_layer=3).num_parameters()
    with mock.patch.object(preparation, "free_host_memory", lambda: 2 * SIZE * room):
        right.train()
        with (
            mock.patch.object(CpuBackend, "exact", lambda _: Kernel("tanh_backward", times(1 + 9 * RANK))),
            pytest.raises(AnychipError, match=r"differs is 'transformer\.h\.1\.mlp.*2 of its 5 blocks"),
        ):
            wrong.train()
    right.save_model()
    right.runtime.collectives.barrier()
    oracle.train(expected, rows, 8)
    oracle.assert_same_weights(type(expected).from_pretrained("out"), expected)
    assert right.plan["verification"].value == "passed"
    assert all("2 of its 5 blocks" in right.plan[topic].reason for topic in ("verification", "loss"))


@case(2, **each(LAYOUTS))
def one_wrong_device_stops_every_process(layout):
    trainer = build(COMPLETE.model("gpt2"), extended(**layout, verify=True), COMPLETE.rows(8))
    wrong = mock.patch.object(CpuBackend, "exact", lambda _: Kernel("tanh_backward", times(1 + 9 * RANK)))
    with wrong, pytest.raises(AnychipError, match=r"first module that differs is 'transformer\.h\.1\.mlp"):
        trainer.train()
