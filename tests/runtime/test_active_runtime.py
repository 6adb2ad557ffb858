import gc
import os
import weakref

import torch

from anychip import Runtime, active_backend, active_runtime
from anychip.contracts import Processes
from support.tasks import CLASSIFY
from support.trainers import build, plain


def test_before_any_runtime_the_environment_chooses_one():
    os.environ.update(ANYCHIP_PRECISION="bf16", ANYCHIP_ZERO_1="1")
    runtime = active_runtime()
    assert (runtime.precision, runtime.request.zero_1, runtime.processes) == ("bf16", True, Processes())
    assert (runtime.groups.data.size, runtime.groups.tensor.size) == (1, 1)
    assert active_runtime() is runtime


def test_it_is_the_newest_until_a_trainer_uses_another():
    trainer = build(CLASSIFY.model("bert"), plain(), CLASSIFY.rows(4))
    newer = Runtime(precision="bf16")
    assert active_runtime() is newer
    trainer.train()
    assert active_runtime() is trainer.runtime
    assert active_backend() is trainer.runtime.backend


def test_it_outlives_its_owner_and_keeps_no_model():
    model = weakref.ref(Runtime(precision="bf16").prepare(torch.nn.Linear(2, 2)))
    gc.collect()
    assert (active_runtime().precision, model()) == ("bf16", None)
