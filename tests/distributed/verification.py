"""The check against the CPU, in every layout."""

from unittest import mock

import pytest
import torch

from anychip import AnychipError, Runtime
from anychip_cpu.backend import CpuBackend
from distributed import LAYOUTS, RANK, each
from distributed.cases import case
from support import oracle
from support.tasks import COMPLETE, collate
from support.trainers import build, extended
from support.wrong_backends import Kernel, times


@case(2, **each(LAYOUTS))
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


@case(2, **each(LAYOUTS))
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


@case(2, **each(LAYOUTS))
def one_wrong_device_stops_every_process(layout):
    trainer = build(COMPLETE.model("gpt2"), extended(**layout, verify=True), COMPLETE.rows(8))
    wrong = mock.patch.object(CpuBackend, "exact", lambda _: Kernel("tanh_backward", times(1 + 9 * RANK)))
    with wrong, pytest.raises(AnychipError, match=r"first module that differs is 'transformer\.h\.1\.mlp"):
        trainer.train()
