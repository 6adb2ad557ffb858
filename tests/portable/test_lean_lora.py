"""`lean_lora` gives PEFT's own results. The adapters start at random, since zeros would hide most errors."""

import copy
from contextlib import nullcontext
from functools import partial

import peft
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from anychip.contracts import Pass
from anychip.portable.blocks import lora_variants
from anychip.portable.speedups.lean_lora import LeanLora
from support import oracle
from support.speedups import trains_like_a_plain_loop, used
from support.tasks import CLASSIFY, COMPLETE, TRANSLATE, collate
from support.trainers import build, extended

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:.*lora_bias")


def config(**settings):
    usual = {"r": 2, "lora_alpha": 3, "target_modules": "all-linear", "init_lora_weights": False}
    return peft.LoraConfig(**{**usual, **settings})


def with_lora(model, **settings):
    torch.manual_seed(0)
    return peft.get_peft_model(model, config(**settings))


def applied(model):
    layers = [each for each in model.modules() if isinstance(each, peft.tuners.lora.Linear)]
    return LeanLora(layers).for_pass(Pass(may_skip_padding=False))


def one_layer(bias=False, dtype=torch.float32, **settings):
    torch.manual_seed(0)
    model = with_lora(nn.Sequential(nn.Linear(8, 12, bias, dtype=dtype)), target_modules=["0"], **settings)
    for weight in model.parameters():
        nn.init.normal_(weight)
    return model.base_model.model[0]


def results(layer, x, around, **keywords):
    layer, x = copy.deepcopy(layer), x.clone().requires_grad_()
    torch.manual_seed(0)
    with around(layer):
        output = layer(x, **keywords)
        output.square().sum().backward()
    return output, x.grad, [weight.grad for weight in layer.parameters()]


def assert_as_in_peft(layer, x, tolerance=1e-5, **keywords):
    found, expected = (results(layer, x, around, **keywords) for around in (applied, nullcontext))
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=100 * tolerance)


@pytest.mark.parametrize("shape", [(3, 5), (5,), (1, 0)])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"bias": True},
        {"lora_dropout": 0.3},
        {"use_rslora": True},
        {"use_dora": True},
        {"lora_bias": True, "bias": True, "init_lora_weights": True},
        {"dtype": torch.bfloat16},
    ],
    ids=lambda settings: next(iter(settings), "plain"),
)
def test_a_layer_of_any_kind_on_inputs_of_any_shape(shape, settings):
    layer, dtype = one_layer(**settings), settings.get("dtype", torch.float32)
    assert_as_in_peft(layer, torch.randn(*shape, 8, dtype=dtype), 1e-5 if dtype is torch.float32 else 1e-2)


@pytest.mark.parametrize("change", ["merged", "disabled", "two adapters", "another adapter", "rescaled", "by example"])
def test_a_layer_follows_the_state_of_its_adapters(change):
    model = with_lora(nn.Sequential(nn.Linear(8, 12, bias=False)), target_modules=["0"])
    model.add_adapter("other", config(target_modules=["0"], r=3))
    layer, keywords = model.base_model.model[0], {}
    match change:
        case "merged":
            layer.merge()
        case "disabled":
            layer.enable_adapters(False)
        case "two adapters":
            layer.set_adapter(["default", "other"])
        case "another adapter":
            layer.set_adapter("other")
        case "rescaled":
            layer.scale_layer(0.3)
        case "by example":
            keywords = {"adapter_names": ["other"]}
    assert_as_in_peft(layer, torch.randn(1, 5, 8), **keywords)


@pytest.mark.parametrize("part", ["base_layer", "lora_A.default", "lora_B.default"])
def test_hooks_see_and_keep_the_usual_values(part):
    layer, x, seen = one_layer(), torch.randn(1, 5, 8), []
    layer.get_submodule(part).register_forward_hook(lambda module, inputs, output: seen.append((inputs, output)))
    with applied(layer):
        layer(x)
    layer(x)
    found, expected = seen
    torch.testing.assert_close(found, expected)


def test_a_layer_whose_forward_was_replaced_is_left_alone():
    layer, x = one_layer(), torch.randn(5, 8)
    layer.forward = torch.neg
    with applied(layer):
        assert torch.equal(layer(x), -x)


def test_under_autocast_no_copy_of_a_half_precision_input_is_kept():
    layer, x = one_layer(dtype=torch.bfloat16), torch.randn(1, 50, 8, dtype=torch.bfloat16)

    def output_and_copies(around):
        saved = []
        noting = torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor), lambda _: None)
        with around, noting, torch.autocast("cpu", torch.bfloat16):
            output = layer(x)
        return output, sum(each.numel() == x.numel() and each.data_ptr() != x.data_ptr() for each in saved)

    (found, ours), (expected, pefts) = output_and_copies(applied(layer)), output_and_copies(nullcontext())
    assert (ours, pefts, found.dtype) == (0, 1, expected.dtype)
    assert (found - expected).norm() < 0.01 * expected.norm()


def test_a_blocks_last_product_is_not_recomputed():
    model = COMPLETE.model("llama", intermediate_size=64)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model, batch, sizes = with_lora(model).train(), collate(COMPLETE.rows(4)), model.config

    def work(around):
        with around, FlopCounterMode(display=False) as counter:
            model(**batch).loss.backward()
        return counter.get_total_flops()

    last_products = 2 * batch["input_ids"].numel() * sizes.intermediate_size * sizes.hidden_size
    assert work(nullcontext()) - work(applied(model)) >= 0.9 * sizes.num_hidden_layers * last_products


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(
    ("task", "family"), [(COMPLETE, "llama"), (COMPLETE, "gpt2"), (CLASSIFY, "bert"), (TRANSLATE, "t5")]
)
def test_training_is_a_plain_loops(task, family, checkpointing, monkeypatch):
    """The probe turns dropout off. Here a factor stands in for it, which shows if it is left out."""
    monkeypatch.setattr(functional, "dropout", lambda x, p=0.5, training=True, inplace=False: x * (1 - p * training))
    model = with_lora(task.model(family), lora_dropout=0.3)
    trainer = trains_like_a_plain_loop(model, task.rows(16), gradient_checkpointing=checkpointing)
    assert "lean_lora" in used(trainer)
    assert not any("forward" in vars(each) for each in model.modules())


def test_a_new_adapter_under_checkpointing_that_keeps_the_products():
    """The probe cannot see a wrong update while B is zero."""
    keeping = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    model = with_lora(COMPLETE.model("llama"), init_lora_weights=True, lora_alpha=16)
    settings = {"gradient_checkpointing_kwargs": {"use_reentrant": False, "context_fn": keeping}}
    trainer = trains_like_a_plain_loop(model, COMPLETE.rows(16), gradient_checkpointing=True, **settings)
    assert "lean_lora" in used(trainer)


def test_a_loss_that_also_runs_the_model_without_its_adapter():
    def against_the_base(model, batch):
        with torch.no_grad(), model.disable_adapter():
            reference = model(**batch).loss
        return (model(**batch).loss - 0.5 * reference).square() / 10

    trainer = trains_like_a_plain_loop(with_lora(COMPLETE.model("llama")), COMPLETE.rows(8), loss_of=against_the_base)
    assert "lean_lora" in used(trainer)


def test_evaluation_is_the_same():
    model, rows = with_lora(COMPLETE.model("llama"), task_type="CAUSAL_LM"), COMPLETE.rows(12)
    trainer = build(model, extended(speedups=True))
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(oracle.evaluate(model, rows), abs=1e-5)
    assert "lean_lora" in used(trainer, "evaluation speed-up ")


def test_the_plan_says_why_dora_does_not_get_it():
    trainer = trains_like_a_plain_loop(with_lora(COMPLETE.model("llama"), use_dora=True), COMPLETE.rows(8))
    assert "no plain LoRA adapter" in trainer.plan["speed-up lean_lora"].reason


@pytest.mark.parametrize("has_variants", [True, False], ids=["PEFT 0.16 and later", "earlier"])
@pytest.mark.parametrize("use_dora", [True, False])
def test_dora_is_told_from_plain_lora(use_dora, has_variants):
    layer = one_layer(use_dora=use_dora)
    if not has_variants:
        del layer.lora_variant
    assert lora_variants(layer) == ({"default"} if use_dora else set())
