"""An add-on's kernels and precision reach the device's model, and never the CPU reference."""

import math
import warnings

import pytest
import torch
from torch.nn import functional

import anychip
from anychip import AnychipError, Runtime, SettingError
from anychip.attributes import replaced
from anychip.contracts import Backend
from support import kernels, oracle
from support.kernels import calls, with_momentum
from support.plugins import register_backend
from support.tasks import CAUSAL, collate
from support.trainers import build, extended, logged

pytestmark = pytest.mark.filterwarnings("error::anychip.AnychipWarning")

ROWS = CAUSAL.rows(12)


@pytest.fixture(autouse=True)
def add_on(isolated):
    kernels.register()


def llama(**changes):
    return CAUSAL.model("llama", num_hidden_layers=1, **changes)


def trainer_of(model, **settings):
    return build(model, extended(**settings), ROWS, optimizers=(with_momentum(model), None))


def test_they_are_verified_and_train_as_the_oracle():
    stock, expected = functional.scaled_dot_product_attention, llama()
    trainer = trainer_of(llama(), per_device_train_batch_size=2, gradient_accumulation_steps=2)
    trainer.train()
    oracle.train(expected, ROWS, 4, optimizer=with_momentum(expected))
    oracle.assert_same_weights(trainer.model, expected)
    used = [trainer.plan[topic].value for topic in ("attention", "optimizer kernel", "verification")]
    assert used == ["acme attention", "acme SGD", "passed"]
    assert set(calls) == {("attention", torch.float32), ("optimizer", torch.float32)}
    assert functional.scaled_dot_product_attention is stock


@pytest.mark.parametrize(
    ("dtype", "settings", "updated"),
    [
        (torch.float32, {"bf16": True}, torch.float32),
        (torch.bfloat16, {"master_weights": False}, torch.bfloat16),
        (torch.bfloat16, {"master_weights": True}, torch.float32),
    ],
)
def test_they_apply_in_half_precision(dtype, settings, updated):
    trainer, expected = trainer_of(llama().to(dtype), verify=False, **settings), llama()
    trainer.train()
    assert set(calls) == {("attention", torch.bfloat16), ("optimizer", updated)}
    assert logged(trainer) == pytest.approx(
        oracle.train(expected, ROWS, 4, optimizer=with_momentum(expected)), rel=0.02
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("fault", "place"),
    [({"attention_gain": 2}, "self_attn"), ({"rate_gain": 2}, "update"), ({"forgets_momentum": True}, "update")],
)
def test_a_wrong_one_is_stopped(fault, place, dtype):
    trainer = trainer_of(llama().to(dtype), plugin_options={"acme": fault}, master_weights=True)
    with pytest.raises(AnychipError, match=f"{place}.*The cause may be the kernel 'acme"):
        trainer.train()
    oracle.assert_same_weights(trainer.model, llama().to(dtype), 0)


def test_a_wrong_kernel_that_a_backend_installs_by_itself_is_stopped_too():
    class Doubling(Backend):
        def running(self, model):
            stock = functional.silu
            return replaced(functional, silu=lambda *args, **keywords: 2 * stock(*args, **keywords))

    register_backend("doubling", create=lambda context: Doubling(context, torch.device("cpu")))
    with pytest.raises(AnychipError, match="does not compute what the CPU does.*act_fn"):
        trainer_of(llama()).train()


@pytest.mark.parametrize("compiled", [{}, {"torch_compile_backend": "eager"}], ids=["eager", "compiled"])
def test_an_attention_kernel_may_call_torchs(compiled):
    trainer, expected = trainer_of(llama(), plugin_options={"acme": {"calls_torch": True}}, **compiled), llama()
    trainer.train()
    oracle.train(expected, ROWS, 4, optimizer=with_momentum(expected))
    oracle.assert_same_weights(trainer.model, expected)
    assert calls["attention", torch.float32]


def test_an_optimizer_kernel_that_forgets_a_small_weight_decay_is_stopped():
    model = llama()
    optimizer = with_momentum(model)
    optimizer.param_groups[0]["weight_decay"] = 1e-6
    with pytest.raises(AnychipError, match="SGD's update"):
        build(model, extended(), ROWS, optimizers=(optimizer, None)).train()


def test_a_skipped_step_leaves_no_trace_in_a_precisions_state():
    runtime, model = Runtime(precision="delayed", verify=False), torch.nn.Sequential(torch.nn.Linear(2, 1))
    model, optimizer = runtime.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", anychip.AnychipWarning)
        for value in (math.inf, 2.0, math.inf):
            with runtime.autocast():
                loss = model(torch.full((1, 2), value)).square().sum()
            runtime.backward(loss)
            runtime.step(optimizer)
    assert model[0].precision.state_dict() == {"peak": 2.0, "scale": 25.5}


def test_a_hand_written_loop_uses_them():
    runtime, model, expected = Runtime(), llama(), llama()
    model, optimizer = runtime.prepare(model, with_momentum(model))
    for start in (0, 4, 8):
        runtime.backward(model(**collate(ROWS[start : start + 4])).loss)
        runtime.step(optimizer)
    oracle.train(expected, ROWS, 4, shuffle=False, optimizer=with_momentum(expected))
    oracle.assert_same_weights(model, expected)
    assert (len(calls), runtime.plan["verification"].value) == (2, "passed")


def test_the_plan_says_when_one_does_not_suit():
    trainer = build(llama(attn_implementation="eager"), extended(max_steps=1), ROWS)
    trainer.train()
    assert trainer.plan["optimizer kernel"].reason == "not acme SGD, since it is for SGD with momentum"
    assert trainer.plan["attention"].reason.endswith("this model has eager")
    assert not calls


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"acne": {}}, "no plugin has options. Did you mean 'acme'"),
        ({"acme": {"rate_gains": 1}}, "Did you mean 'rate_gain'"),
        ({"acme": {"rate_gain": "high"}}, "plugin option 'rate_gain' is 'high'. Give a value of type float"),
        ({"acme": 3}, "Give a dictionary"),
    ],
)
def test_an_add_ons_options_are_typed(given, message):
    with pytest.raises(SettingError, match=message):
        Runtime(plugin_options=given)


def test_a_vendors_arguments_may_set_them_and_none_is_dropped_silently():
    class Arguments:
        @anychip.hookimpl
        def anychip_arguments(self):
            def meaning(value):
                return {"plugin_options": {"acme": {"rate_gain": value}}, "zero1": True, "master_weights": "false"}

            return [anychip.contracts.ArgumentSpec(name="acme_gain", meaning=meaning)]

    anychip.register(Arguments)
    args = extended(plugin_options={"acme": {"attention_gain": 3}})
    args.acme_gain = 2
    with pytest.warns(anychip.AnychipWarning, match="acme_gain takes it to mean zero1=True.*Did you mean 'zero_1'"):
        trainer = build(llama(), args)
    assert trainer.runtime.request.plugin_options == {"acme": {"attention_gain": 3, "rate_gain": 2}}
    assert trainer.runtime.request.master_weights is False


def test_a_precision_converts_modules_and_its_state_is_resumed():
    settings = {"precision": "delayed", "gradient_accumulation_steps": 2, "per_device_train_batch_size": 2}
    settings["save_steps"] = 1
    first = trainer_of(llama(), **settings, save_strategy="steps")
    first.train()
    assert (type(first.model.lm_head), calls["convert"]) == (kernels.DelayedLinear, 1)
    assert first.plan["verification"].value == "passed"
    assert first.model.lm_head.precision.scale != 1
    # Neither verification nor the probes have left a trace in the state.
    second, unchecked = trainer_of(llama(), **settings), trainer_of(llama(), **settings, verify=False)
    second.train("out/checkpoint-1")
    unchecked.train()
    for other in (second, unchecked):
        oracle.assert_same_weights(other.model, first.model, 0)
    plain = type(first.model).from_pretrained("out/checkpoint-3")
    oracle.assert_same_weights(plain, first.model, 0)
    with pytest.raises(SettingError, match="prepared for another precision"):
        trainer_of(first.model).train()
    scale = first.model.lm_head.precision.scale
    trainer_of(first.model, **settings, verify=False, max_steps=1).train()
    assert first.model.lm_head.precision.scale not in (1, scale)
