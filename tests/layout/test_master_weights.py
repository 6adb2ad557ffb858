"""Half-precision weights learn through fp32 copies, or the run says what is lost."""

import math
import warnings

import pytest
import torch

from anychip import AnychipError, AnychipWarning, Runtime, SettingError
from support import oracle
from support.optimizers import Two
from support.tasks import CAUSAL, collate
from support.trainers import build, extended, plain

pytestmark = pytest.mark.filterwarnings("error::anychip.AnychipWarning", "ignore:.*end as they began")

ROWS = CAUSAL.rows(16)
SLOW_ADAMW = {"optim": "adamw_torch", "learning_rate": 1e-5, "save_steps": 2}


def model_in(dtype):
    return CAUSAL.model("llama", num_hidden_layers=1).to(dtype)


def masters_of(trainer):
    return {name: trainer.optimizer.state[weight]["master_weight"] for name, weight in trainer.model.named_parameters()}


def by_hand(model, scale=1.0):
    """Train fp32 copies on the model's gradients, as mixed precision is usually written. Returns the copies."""
    copies = {name: weight.detach().float() for name, weight in model.named_parameters()}
    optimizer = torch.optim.AdamW(copies.values(), SLOW_ADAMW["learning_rate"], weight_decay=0)
    for indices in torch.tensor(oracle.epoch_order(len(ROWS), 0)).split(4):
        with torch.autocast("cpu", model.dtype, enabled=scale > 1):
            loss = model(**collate([ROWS[index] for index in indices])).loss
        (loss * scale).backward()
        for name, weight in model.named_parameters():
            copies[name].grad, weight.grad = weight.grad.float() / scale, None
        optimizer.step()
        for name, weight in model.named_parameters():
            weight.data.copy_(copies[name])
    return copies


@pytest.mark.parametrize(
    ("dtype", "settings", "scale"),
    [(torch.bfloat16, {"master_weights": True}, 1), (torch.float16, {}, 1), (torch.float16, {"fp16": True}, 1024)],
)
def test_the_copies_are_those_of_a_hand_written_loop(dtype, settings, scale):
    trainer = build(model_in(dtype), extended(**SLOW_ADAMW, **settings), ROWS)
    if loss_scale := trainer.runtime._engine.precision.loss_scale:
        loss_scale.scale = scale
    trainer.train()
    expected = by_hand(model_in(dtype), scale)
    torch.testing.assert_close(masters_of(trainer), expected, rtol=0, atol=1e-8)
    assert all(torch.equal(weight, expected[name].to(dtype)) for name, weight in trainer.model.named_parameters())
    assert trainer.plan["master weights"].value is True


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"bf16": True, "fsdp": "full_shard"}, True),
        ({"deepspeed": {"bf16": {"enabled": True}, "zero_optimization": {"stage": 1}}}, True),
        ({"bf16": True, "fsdp": "full_shard", "master_weights": False}, False),
        ({"fsdp": "full_shard"}, False),
        ({"bf16": True, "fully_shard": True}, False),
    ],
)
def test_they_are_kept_where_fsdp_or_deepspeed_would(settings, kept):
    trainer = build(model_in(torch.bfloat16), extended(max_steps=1, **settings), ROWS)
    trainer.train()
    assert trainer.plan["master weights"].value is kept
    assert ("master_weight" in trainer.optimizer.state[trainer.model.lm_head.weight]) is kept


@pytest.mark.parametrize("setting", [True, "auto", False])
def test_resuming(setting):
    saving = {**SLOW_ADAMW, "save_strategy": "steps"}
    first = build(model_in(torch.bfloat16), extended(**saving, master_weights=True), ROWS)
    first.train()
    second = build(model_in(torch.bfloat16), extended(**SLOW_ADAMW, master_weights=setting), ROWS)
    second.train("out/checkpoint-2")
    if setting:
        torch.testing.assert_close(masters_of(second), masters_of(first), rtol=0, atol=0)
        assert second.plan["master weights"].value is True
    else:
        state = second.optimizer.state[second.model.lm_head.weight]
        assert ("master_weight" in state, state["exp_avg"].dtype, int(state["step"])) == (False, torch.bfloat16, 4)


def test_a_run_without_them_is_resumed_with_them():
    saving = {**SLOW_ADAMW, "save_strategy": "steps"}
    build(model_in(torch.bfloat16), extended(**saving, master_weights=False), ROWS).train()
    trainer = build(model_in(torch.bfloat16), extended(**SLOW_ADAMW, master_weights=True), ROWS)
    trainer.train("out/checkpoint-2")
    state = trainer.optimizer.state[trainer.model.lm_head.weight]
    assert (state["master_weight"].dtype, state["exp_avg"].dtype, int(state["step"])) == (torch.float32,) * 2 + (4,)


def test_a_change_to_a_weight_reaches_its_copy_and_hooks_see_the_models_weights():
    runtime, model, seen = Runtime(master_weights=True), torch.nn.Linear(2, 1, bias=False).bfloat16(), []
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    optimizer.register_step_post_hook(lambda each, *_: seen.append(each.param_groups[0]["params"][0] is model.weight))
    runtime.prepare(model, optimizer)
    model.weight.data.fill_(1)
    for step in range(2):
        runtime.backward(model.weight.sum())
        runtime.step(optimizer)
        model.weight.data[0, 0] = 2 + step
    assert optimizer.state[model.weight]["master_weight"].tolist() == [pytest.approx([2 - 1e-4, 1 - 2e-4], abs=1e-6)]
    assert seen == [True, True]


def test_updates_that_round_away_warn_once_the_warm_up_is_over():
    schedule = {"lr_scheduler_type": "constant_with_warmup", "warmup_steps": 2}
    with pytest.warns(AnychipWarning, match=r"round away: in one step, \d\d% .*master_weights=True"):
        build(model_in(torch.bfloat16), plain(**SLOW_ADAMW, **schedule), ROWS).train()
    # Its warm-up has the same small rates.
    schedule = {**schedule, "learning_rate": 1e-2, "warmup_steps": 1000, "optim": "adamw_torch"}
    build(model_in(torch.bfloat16), plain(**schedule), ROWS).train()
    trainer = build(model_in(torch.bfloat16), plain(optim="adamw_torch", learning_rate=1e-2), ROWS)
    trainer.train()
    assert trainer.plan["master weights"].reason.startswith("measured")
    build(model_in(torch.bfloat16), extended(**SLOW_ADAMW, master_weights=False), ROWS).train()


def test_a_run_whose_whole_change_rounds_away_in_the_model_warns_at_its_end():
    implied = {**SLOW_ADAMW, "bf16": True, "fsdp": "full_shard"}
    with pytest.warns(AnychipWarning, match=r"\d\d% of the trained weights end as they began"):
        build(model_in(torch.bfloat16), extended(**implied), ROWS).train()
    with warnings.catch_warnings():
        warnings.simplefilter("error", AnychipWarning)
        build(model_in(torch.bfloat16), extended(**{**implied, "learning_rate": 1e-2}), ROWS).train()


@pytest.mark.parametrize("steps", [1, 4])
def test_an_update_that_spoils_the_weights_stops_the_run(steps):
    trainer = build(model_in(torch.float16), extended(**SLOW_ADAMW, master_weights=False, max_steps=steps), ROWS)
    with pytest.raises(AnychipError, match="spoilt the weights.*master_weights=True"):
        trainer.train()
    assert trainer.state.global_step == 1


def test_a_weight_that_is_infinite_by_design_does_not():
    model = model_in(torch.float32)
    model.forbidden = torch.nn.Parameter(torch.full((1,), -math.inf))
    assert build(model, plain(save_strategy="epoch"), ROWS).train().global_step == 4


def test_a_weight_that_is_not_made_yet_does_not_either():
    runtime, model = Runtime(), torch.nn.LazyLinear(1)
    optimizer = runtime.prepare(model, torch.optim.SGD(model.parameters(), 0.1))[1]
    runtime.backward(model(torch.ones(3)).sum())
    assert runtime.step(optimizer) == 2


def test_an_optimizer_that_cannot_have_them():
    def trainer(dtype, **settings):
        model = model_in(dtype)
        return build(model, extended(max_steps=1, **settings), ROWS, optimizers=(Two(model.parameters()), None))

    with pytest.raises(SettingError, match="Two cannot update fp32 master weights"):
        trainer(torch.bfloat16, master_weights=True).train()
    with pytest.warns(AnychipWarning, match="Two cannot update fp32 master weights"):
        trainer(torch.bfloat16, bf16=True, fsdp="full_shard").train()


def test_verification_updates_fp16_weights_as_the_run_does():
    trainer = build(model_in(torch.float16), extended(**SLOW_ADAMW, verify=True, max_steps=1), ROWS)
    trainer.train()
    assert "AdamW's update agrees" in trainer.plan["verification"].reason
