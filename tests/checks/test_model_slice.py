"""Which blocks a slice keeps, and what a probe holds and finds on one."""

import copy

import pytest
import torch
from torch import nn

import anychip
from anychip.checks import probe
from anychip.checks.model_slice import ModelSlice
from anychip.checks.objective import Objective
from anychip.runtime.runtime import engine_of
from support import late_losses, oracle
from support.tasks import CAUSAL, COMPLETE, TRANSLATE, Stream, collate
from support.trainers import build, extended


def kept(model, depth, owner="model.layers"):
    left_out = ModelSlice.of(model, depth).left_out
    return [number for number in range(len(model.get_submodule(owner))) if f"{owner}.{number}" not in left_out]


def test_the_first_blocks_of_each_kind_are_kept():
    assert kept(CAUSAL.model("llama", num_hidden_layers=6), 2) == [0, 1]
    windows = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 3}
    assert kept(CAUSAL.model("qwen3", num_hidden_layers=6, **windows), 2) == [0, 1, 3, 4]
    partly_frozen = CAUSAL.model("llama", num_hidden_layers=6)
    partly_frozen.model.layers[:4].requires_grad_(False)
    assert kept(partly_frozen, 1) == [0, 4]


def test_small_blocks_and_tied_ones_stay():
    model = nn.ModuleDict({"small": nn.Sequential(*(nn.Conv1d(1, 1, 2, 2) for _ in range(3)))})
    model["large"] = nn.Sequential(*(nn.Linear(16, 16) for _ in range(4)))
    model["large"][3].weight = model["large"][2].weight
    assert ModelSlice.of(model, 1).left_out == {"large.1"}


@pytest.mark.parametrize("recomputing", [None, {"use_reentrant": True}, {"use_reentrant": False}])
@pytest.mark.parametrize(("task", "family"), [(CAUSAL, "llama"), (TRANSLATE, "t5")])
def test_a_slice_computes_what_a_shallower_model_does(task, family, recomputing):
    depth = "num_layers" if family == "t5" else "num_hidden_layers"
    deep, shallow = (task.model(family, **{depth: layers}, use_cache=False).train() for layers in (4, 2))
    shallow.load_state_dict(deep.state_dict(), strict=False)
    if recomputing:
        deep.gradient_checkpointing_enable(recomputing)
    # T5's first block is a kind of its own.
    model_slice, batch = ModelSlice.of(deep, 1 if family == "t5" else 2), collate(task.rows(3))
    before = deep(**batch).loss
    with model_slice.applied(deep):
        deep(**batch).loss.backward()
    shallow(**batch).loss.backward()
    found = {name: weight.grad for name, weight in deep.named_parameters() if weight.grad is not None}
    torch.testing.assert_close(found, {name: weight.grad for name, weight in shallow.named_parameters()})
    assert found.keys() == model_slice.named_parameters(deep).keys()
    assert deep(**batch).loss == before


def test_a_slice_has_a_hidden_state_for_every_block():
    model, batch = CAUSAL.model("llama", num_hidden_layers=4), collate(CAUSAL.rows(3))
    with ModelSlice.of(model, 2).applied(model):
        sliced = model(**batch, output_hidden_states=True).hidden_states
    full = model(**batch, output_hidden_states=True).hidden_states
    assert len(sliced) == len(full) == 5
    assert torch.equal(sliced[3], full[2]) and not torch.equal(full[3], full[2])


def test_a_probe_drops_each_gradient_before_the_next_arrives():
    model, held = CAUSAL.model("gpt2"), []
    for weight in model.parameters():
        weight.register_hook(lambda _: held.append(sum(each.grad is not None for each in model.parameters())))
    objective = Objective(placed=engine_of(anychip.Runtime()).place_model(model))
    measured = probe.Probe(objective).measure(batch := collate(CAUSAL.rows(3)))
    assert set(held) == {0}
    model(**batch).loss.backward()
    torch.testing.assert_close(measured.float(), torch.cat([weight.grad.flatten() for weight in model.parameters()]))


def exactly_trained(model, examples, cls=None):
    oracle.train(expected := copy.deepcopy(model), examples, 8, shuffle=False)
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "max_steps": len(examples) // 8}
    (trainer := build(model, extended(**sizes, remove_unused_columns=False), Stream(examples), cls)).train()
    oracle.assert_same_weights(model, expected)
    return trainer.plan


def test_a_large_model_is_probed_on_a_slice_unless_the_loss_is_the_users_own(monkeypatch):
    class Custom(anychip.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).loss

    monkeypatch.setattr(probe, "_LARGE_MODEL", 0)
    model, calls = COMPLETE.model("llama", num_hidden_layers=4), []
    last = model.model.layers[3]
    last.register_forward_hook(lambda module, *_: calls.append(module))
    assert "a slice of the model with 2 of its 4 blocks" in exactly_trained(model, COMPLETE.rows(8))["loss"].reason
    assert calls.count(last) == 4  # The step's own passes.
    assert "slice" not in exactly_trained(model, COMPLETE.rows(8), Custom)["loss"].reason


def test_a_slice_does_not_hide_that_the_width_is_read(monkeypatch):
    monkeypatch.setattr(probe, "_LARGE_MODEL", 0)
    shallow, examples = late_losses.stretching("dynamic")
    shallow.config.num_hidden_layers = 4
    assert exactly_trained(type(shallow)(shallow.config), examples)["micro-batch width"].value == "the step's"
