"""ZeRO-1 in even slices: what it sends, what it slices, and what the user's code sees."""

import copy
import math
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from torch import nn, optim

from anychip import Runtime, SettingError, Trainer, hookimpl, portable, register
from anychip.contracts import Zero1Offer
from anychip.portable.sliced_optimizer import _ELEMENT_WISE, SlicedOptimizer
from distributed import RANK, SIZE, ZERO
from distributed.cases import case
from support import oracle
from support.flat_zero_1 import FlatRanges
from support.plugins import register_backend
from support.tasks import CLASSIFY
from support.trainers import build, extended


class Odd(nn.Module):
    """Its weights are a scalar, one too small for all ranks, one that is not contiguous, and one of an odd size."""

    def __init__(self, sparse=False):
        super().__init__()
        torch.manual_seed(0)
        self.gain, self.shift = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.ones(1))
        self.turned, self.table = nn.Parameter(torch.randn(5, 3).T), nn.Embedding(7, 3, sparse=sparse)

    def forward(self, ids):
        return (self.gain * self.table(ids) @ self.turned + self.shift).square().mean()


IDS = torch.arange(8) % 7


def take_steps(runtime, model, optimizer, count):
    for _ in range(count):
        with runtime.no_sync():
            runtime.backward(model(IDS.chunk(SIZE)[RANK]))
        runtime.step(optimizer, max_grad_norm=0.5)


def take_plain_steps(model, optimizer, count):
    for _ in range(count):
        model(IDS).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()


def with_optimizer(model, kind=optim.SGD):
    return model, kind(model.parameters(), 0.05, **({"momentum": 0.9} if kind is optim.SGD else {}))


def saved_state(folder):
    parts = [torch.load(path, weights_only=True) for path in Path(folder).glob("optimizer*.pt")]
    return {index: state for part in parts for index, state in part["state"].items()}


@case(2, 4)
def zero_1_slices_each_element_wise_optimizer_and_saves_its_full_state():
    runtime = Runtime(**ZERO)
    for kind in _ELEMENT_WISE:
        (model, optimizer), expected = runtime.prepare(*with_optimizer(Odd(), kind)), with_optimizer(Odd(), kind)
        take_steps(runtime, model, optimizer, 2)
        runtime.save(kind.__name__, model, optimizer)
        take_plain_steps(*expected, 2)
        torch.testing.assert_close(saved_state(kind.__name__), expected[1].state_dict()["state"], msg=kind.__name__)

        model, optimizer = runtime.prepare(*with_optimizer(Odd(), kind))
        runtime.load(kind.__name__, model, optimizer)
        held = [each for each in optimizer.state[model.module.table.weight].values() if each.ndim]
        assert 0 < max(each.untyped_storage().nbytes() for each in held) <= 4 * math.ceil(21 / SIZE)
        take_steps(runtime, model, optimizer, 1)
        take_plain_steps(*expected, 1)
        oracle.assert_same_weights(model.module, expected[0])
    assert runtime.plan["optimizer state"].value == "even slices"


@case(2)
def zero_1_keeps_parameters_whole_for_adafactor():
    runtime, expected = Runtime(**ZERO), with_optimizer(Odd(), optim.Adafactor)
    model, optimizer = runtime.prepare(*with_optimizer(Odd(), optim.Adafactor))
    take_steps(runtime, model, optimizer, 2)
    take_plain_steps(*expected, 2)
    oracle.assert_same_weights(model.module, expected[0])
    decision = runtime.plan["optimizer state"]
    assert (decision.value, "Adafactor" in decision.reason) == ("whole parameters", True)
    assert 0 < len(optimizer.state) < 4


@case(2)
def zero_1_takes_sparse_gradients_and_a_state_dict_that_the_user_loads():
    runtime, expected = Runtime(**ZERO), with_optimizer(Odd())
    model, optimizer = runtime.prepare(*with_optimizer(Odd(sparse=True)))
    take_plain_steps(*expected, 1)
    model.module.load_state_dict(expected[0].state_dict())
    optimizer.load_state_dict(copy.deepcopy(expected[1].state_dict()))
    take_steps(runtime, model, optimizer, 2)
    take_plain_steps(*expected, 2)
    oracle.assert_same_weights(model.module, expected[0])
    with pytest.raises(SettingError, match="sliced for zero_1=True in another layout"):
        Runtime().prepare(optimizer)


@case(2)
def zero_1_skips_a_step_on_all_ranks_if_one_slice_is_not_finite():
    runtime = Runtime(**ZERO)
    model, optimizer = runtime.prepare(*with_optimizer(Odd()))
    with runtime.no_sync():
        runtime.backward(model(IDS))
    model.module.table.weight.grad[0, 0] = math.inf if RANK else 0
    assert not runtime.step(optimizer).isfinite()
    oracle.assert_same_weights(model.module, Odd(), 0)


@case(2)
def zero_1_gives_master_weights_the_gradients_that_underflow_in_fp16():
    runtime, model = Runtime(**ZERO, precision="fp16"), nn.Linear(5, 1, bias=False).half()
    nn.init.zeros_(model.weight)
    model, optimizer = runtime.prepare(model, optim.SGD(model.parameters(), 2.0**20))
    with runtime.no_sync():
        runtime.backward(2.0**-30 * model((2 * RANK + torch.arange(5)).half()).float().sum())
    runtime.step(optimizer)
    assert (-(2**10) * model.module.weight).tolist() == [[1, 2, 3, 4, 5]]


class Writes(transformers.TrainerCallback):
    """Notes how many bytes this process has written by the end of each step, which gloo's sockets count towards."""

    def __init__(self):
        self.totals = []

    def on_step_end(self, *_, **__):
        counters = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
        self.totals.append(int(counters["wchar"]))


if Path("/proc/self/io").exists():

    @case(2, 4)
    def zero_1_sends_no_more_than_data_parallel():
        def sent(**layout):
            model, writes = CLASSIFY.model("bert", intermediate_size=8192), Writes()
            trainer = build(model, extended(**layout, max_steps=3), CLASSIFY.rows(48), callbacks=[writes])
            trainer.train()
            return trainer.runtime.collectives.sum_numbers([writes.totals[2] - writes.totals[1]])[0]

        assert 0.95 < sent(**ZERO) / sent() < 1.05


def gradient_norm(model):
    return float(nn.utils.get_total_norm([weight.grad for weight in model.parameters() if weight.grad is not None]))


@case(2, callback=("callback",), added_later=("added later",), subclass=("subclass",))
def zero_1_shows_the_full_gradients_to_a_reader(reader):
    """A callback may be on one rank alone."""
    norms = []

    class Reads(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            norms.append(gradient_norm(model))

    class AddsIt(transformers.TrainerCallback):
        def on_step_end(self, args, state, *_, **__):
            if state.global_step == 1:
                trainer.add_callback(Reads)

    class Reading(Trainer):
        def training_step(self, model, *rest):
            loss = super().training_step(model, *rest)
            norms.append(gradient_norm(model))
            return loss

    rows, expected = CLASSIFY.rows(16), CLASSIFY.model("bert")
    callbacks = {"callback": [Reads], "added later": [AddsIt]}.get(reader) if RANK == 1 else None
    kind = Reading if reader == "subclass" else Trainer
    trainer = build(CLASSIFY.model("bert"), extended(**ZERO), rows, kind, callbacks=callbacks)
    trainer.train()
    optimizer, wanted = optim.SGD(expected.parameters(), oracle.LEARNING_RATE), []
    optimizer.register_step_pre_hook(lambda *_: wanted.append(gradient_norm(expected)))
    oracle.train(expected, rows, 8, optimizer=optimizer)
    oracle.assert_same_weights(trainer.model, expected)
    assert RANK == 0 or norms[-1] == pytest.approx(wanted[-1])
    assert trainer.plan["gradient reduction"].value == ("reduce-scatter" if reader == "added later" else "all-reduce")


@case(2)
def zero_1_leaves_buffers_to_data_parallel():
    def note(*_):
        seen.append(float(model.last_writer))
        model.last_writer.fill_(RANK)

    model, seen = CLASSIFY.model("bert"), []
    model.register_buffer("last_writer", torch.zeros(()))
    model.register_forward_hook(note)
    trainer = build(model, extended(**ZERO), CLASSIFY.rows(24))
    trainer.train()
    assert (seen[-1], trainer.plan["gradient reduction"].value) == (0, "reduce-scatter")


@case(2)
def zero_1_gives_a_loss_the_data_parallel_wrapper_which_sends_no_gradient():
    def note_gradient(*_):
        sums.append(float(model.classifier.weight.grad.norm()))

    class Unwrapping(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            wrappers.append(type(model))
            return model(**inputs).loss

    rows, model, expected, wrappers, sums = CLASSIFY.rows(8), CLASSIFY.model("bert"), CLASSIFY.model("bert"), [], []
    trainer, reduce = build(model, extended(**ZERO), rows, Unwrapping), SlicedOptimizer.reduce_gradients
    with mock.patch.object(SlicedOptimizer, "reduce_gradients", lambda *args: note_gradient(*args) or reduce(*args)):
        trainer.train()
    oracle.train(expected, rows, 8)
    oracle.assert_same_weights(model, expected)
    assert wrappers[-1] is torch.nn.parallel.DistributedDataParallel
    assert len(set(trainer.runtime.collectives.all_gather_object(sums[-1]))) == 2


@case(2)
def a_vendors_zero_1_reduces_slices_and_saves_in_its_own_way():
    class Vendor:
        @hookimpl
        def anychip_collectives(self, backend):
            return [portable.collectives_offer("gloo")] if backend.name == "flat" else []

        @hookimpl
        def anychip_zero_1(self, backend):
            return [Zero1Offer(name="flat ranges", create=FlatRanges)] if backend.name == "flat" else []

    register(Vendor, "flat")
    register_backend("flat", priority=-5)
    rows, expected, vendors = CLASSIFY.rows(24), CLASSIFY.model("bert"), {**ZERO, "backend": "flat"}
    momentum = optim.SGD(expected.parameters(), oracle.LEARNING_RATE, 0.9)
    oracle.train(expected, rows, 8, max_norm=0.5, optimizer=momentum)
    runs = {"first": (vendors, None), "ours": (ZERO, "first/checkpoint-1"), "last": (vendors, "ours/checkpoint-2")}
    for folder, (layout, resume) in runs.items():
        model = CLASSIFY.model("bert")
        args = extended(**layout, output_dir=folder, max_grad_norm=0.5, save_strategy="steps", save_steps=1)
        build(model, args, rows, optimizers=(optim.SGD(model.parameters(), oracle.LEARNING_RATE, 0.9), None)).train(
            resume
        )
        oracle.assert_same_weights(model, expected)
