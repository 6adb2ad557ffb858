"""Optimizers that are not of torch's usual kind."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

from anychip import CheckpointError, Runtime
from anychip.layout.optimizer_kinds import why_not_zero_1
from support import oracle
from support.optimizers import Estimating, Momentum, Normalising, Thawing, Two, WithModes, with_frozen_layers
from support.tasks import CLASSIFY
from support.trainers import ADAMW, build, extended

ROWS = CLASSIFY.rows(20)
SAVING = {"save_strategy": "steps", "save_steps": 1}


def trainer_with(kind, **settings):
    model = CLASSIFY.model("bert")
    return build(
        model, extended(**SAVING, **settings), ROWS, eval_dataset=ROWS, optimizers=(kind(model.parameters()), None)
    )


@pytest.mark.parametrize("kind", [Two, WithModes])
def test_a_resume_is_exact(kind):
    full, resumed = trainer_with(kind), trainer_with(kind)
    full.train()
    resumed.train("out/checkpoint-2")
    oracle.assert_same_weights(resumed.model, full.model, 0)


@pytest.mark.parametrize(("saved", "loaded"), [(Two, Momentum), (Momentum, Two)])
def test_another_optimizers_state_is_refused(saved, loaded):
    trainer_with(saved, max_steps=1).train()
    with pytest.raises(CheckpointError, match="Use the same optimizer"):
        trainer_with(loaded).train("out/checkpoint-1")


def test_the_weights_of_evaluation_mode_are_saved_and_training_goes_on_from_the_others():
    trainer, expected = trainer_with(WithModes), CLASSIFY.model("bert")
    trainer.train()
    trainer.save_model("final")
    optimizer = WithModes(expected.parameters())
    optimizer.train()
    oracle.train(expected, ROWS, 4, optimizer=optimizer)
    oracle.assert_same_weights(trainer.model, expected)
    optimizer.eval()
    for folder in ("final", "out/checkpoint-5"):
        oracle.assert_same_weights(load_file(f"{folder}/model.safetensors"), expected)


def test_the_best_model_is_not_spoilt_by_a_later_change_of_mode():
    settings = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True, "max_steps": 3}
    trainer = trainer_with(WithModes, **settings)
    trainer.add_callback(SkipsTheLastEvaluation())
    trainer.train()
    trainer.save_model("final")
    best = load_file(f"{trainer.state.best_model_checkpoint}/model.safetensors")
    oracle.assert_same_weights(load_file("final/model.safetensors"), best, 0)
    oracle.assert_same_weights(trainer.model, best, 0)


class SkipsTheLastEvaluation(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_evaluate = state.global_step < state.max_steps


def thawing(when, **settings):
    args = extended(**ADAMW, **SAVING, **settings)
    return build(with_frozen_layers(CLASSIFY.model("bert")), args, ROWS, callbacks=[Thawing(when)])


@pytest.mark.parametrize("when", ["at the step", "while frozen", "once"])
def test_groups_that_were_added_are_resumed_whether_or_not_the_callback_adds_them_again(when, recwarn):
    full = thawing(when)
    full.train()
    # At step 3 one group is in the checkpoint and the other is about to be added. The resumed run saves step 4.
    for step in (3, 4):
        resumed = thawing(when)
        resumed.train(f"out/checkpoint-{step}")
        oracle.assert_same_weights(resumed.model, full.model, 1e-7)
    assert any("follow the first group's" in str(each.message) for each in recwarn) == (when == "at the step")


def test_a_loop_resumes_parameters_that_joined_a_group():
    def prepared():
        model = torch.nn.Linear(2, 2)
        model.bias.requires_grad = False
        return runtime.prepare(model, torch.optim.AdamW([model.weight]))

    runtime = Runtime()
    model, optimizer = prepared()
    optimizer.param_groups[0]["params"].append(model.bias.requires_grad_())
    runtime.backward(model(torch.ones(2)).square().sum())
    runtime.step(optimizer)
    runtime.save("saved", model, optimizer)
    resumed, resumed_optimizer = prepared()
    runtime.load("saved", resumed, resumed_optimizer)
    assert resumed.bias.requires_grad
    torch.testing.assert_close(resumed_optimizer.state_dict(), optimizer.state_dict())


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (Momentum, "None"),
        (torch.optim.AdamW, "None"),
        (Two, "state_dict"),
        (WithModes, "eval() may change weights"),
        (Normalising, "depends on other weights"),
        (Estimating, "depends on other weights"),
    ],
)
def test_which_optimizers_zero_1_can_shard(kind, reason):
    model = CLASSIFY.model("bert")
    optimizer = kind(model.parameters())
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)
    optimizer.register_step_post_hook(lambda *_: pytest.fail("The probe ran a hook"))
    assert reason in str(why_not_zero_1(optimizer))
    assert not optimizer.state
    oracle.assert_same_weights(model, CLASSIFY.model("bert"), 0)
