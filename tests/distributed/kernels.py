"""Master weights, kernels and a converting precision, in every layout."""

from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import anychip
from anychip.discovery import registry
from distributed import FULL, LAYOUTS, RANK, TENSOR, each
from distributed.cases import case
from support import kernels, oracle
from support.kernels import calls, with_momentum
from support.tasks import CAUSAL
from support.trainers import build, extended, logged

ROWS = CAUSAL.rows(12)
STEP = {"effective_batch_size": 4, "save_strategy": "steps", "save_steps": 1}


def llama():
    return CAUSAL.model("llama", num_hidden_layers=1)


@contextmanager
def add_on():
    kernels.register()
    try:
        yield
    finally:
        registry._registry.cache_clear()


def saved_masters(folder):
    parts = [torch.load(path, weights_only=True) for path in Path(folder).glob("optimizer*.pt")]
    names = [name for group in parts[0]["param_groups"] for name in group["param_names"]]
    return {names[index]: state["master_weight"] for part in parts for index, state in part["state"].items()}


@case(2, **each(LAYOUTS))
def master_weights_are_sharded_saved_and_resumed_anywhere(layout):
    settings = {**STEP, "learning_rate": 1e-3, "master_weights": True}
    trainer = build(llama().bfloat16(), extended(**settings, **layout), ROWS)
    trainer.train()
    start, expected = dict(llama().bfloat16().float().named_parameters()), llama().bfloat16().float()
    oracle.train(expected, ROWS, 4, optimizer=torch.optim.SGD(expected.parameters(), 1e-3))

    def error(folder):
        masters = saved_masters(folder)
        pairs = [(masters[name] - weight, start[name] - weight) for name, weight in expected.named_parameters()]
        off, moved = (torch.cat([each.flatten() for each in side]).norm().item() for side in zip(*pairs, strict=True))
        return off / moved

    assert error("out/checkpoint-3") < 0.05
    masters = [state["master_weight"] for state in trainer.optimizer.state.values() if state]
    held = sum(getattr(master, "_local_tensor", master).numel() for master in masters)
    assert (held < 0.9 * expected.num_parameters()) == bool(layout)
    other = {**settings, **(TENSOR if layout == FULL else FULL), "output_dir": "other", "master_weights": "auto"}
    build(llama().bfloat16(), extended(**other), ROWS).train("out/checkpoint-1")
    assert error("other/checkpoint-3") < 0.05


@case(2, **each(LAYOUTS), exhaustive=["zero"])
def an_add_ons_kernels_are_verified_and_match_the_oracle(layout):
    def trainer(**settings):
        model = llama()
        return build(model, extended(**STEP, **layout, **settings), ROWS, optimizers=(with_momentum(model), None))

    expected = llama()
    oracle.train(expected, ROWS, 4, optimizer=with_momentum(expected))
    with add_on():
        trainer(verify=False).train()
        assert set(calls) == {("attention", torch.float32), ("optimizer", torch.float32)}
        oracle.assert_same_weights(type(expected).from_pretrained("out/checkpoint-3"), expected)
        for fault in ({"attention_gain": 1 + RANK}, {"rate_gain": 1 + RANK}):
            with pytest.raises(anychip.AnychipError, match="The cause may be the kernel"):
                trainer(plugin_options={"acme": fault}, output_dir="wrong").train()


@case(2)
def a_precision_converts_modules_before_they_are_sharded():
    with add_on():
        trainer = build(llama(), extended(**STEP, **FULL, precision="delayed"), ROWS)
        trainer.train()
    assert (type(trainer.model.lm_head), trainer.plan["verification"].value) == (kernels.DelayedLinear, "passed")
    assert logged(trainer) == pytest.approx(oracle.train(llama(), ROWS, 4), rel=0.02)


@case(2)
def adamw_is_fused_under_tensor_parallel():
    trainer, expected = (
        build(llama(), extended(**STEP, **TENSOR, optim="adamw_torch", adam_epsilon=1e-3), ROWS),
        llama(),
    )
    trainer.train()
    optimizer = torch.optim.AdamW(expected.parameters(), oracle.LEARNING_RATE, eps=1e-3, weight_decay=0)
    oracle.train(expected, ROWS, 4, optimizer=optimizer)
    oracle.assert_same_weights(type(expected).from_pretrained("out/checkpoint-3"), expected, 1e-4)
    assert trainer.plan["optimizer kernel"].value == "fused AdamW"


@case(2)
def the_bare_model_is_autocast_beside_data_parallel():
    gaps = []

    class Twice(anychip.Trainer):
        def compute_loss(self, model, inputs, **_):
            outputs = model(**inputs)
            with torch.no_grad():
                gaps.append((self.model(**inputs).logits - outputs.logits).abs().max().item())
            return outputs.loss

    trainer = build(llama(), extended(bf16=True, max_steps=1), ROWS, Twice)
    trainer.train()
    assert (gaps[-1], trainer.plan["gradient averaging"].value) == (0, "during backward")
