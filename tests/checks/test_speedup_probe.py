"""Speed-ups are shown exact in fp32 on a slice, whatever the weights' type, and the real model is shown to run."""

import copy
from unittest import mock

import peft
import pytest
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import anychip
from anychip.checks import fp32_probe, probe
from anychip.contracts import DeviceMemory
from anychip_cpu.backend import CpuBackend
from support import oracle
from support.offered_speedups import offer, slightly_wrong
from support.speedups import trains_like_a_plain_loop, used
from support.tasks import CLASSIFY, COMPLETE
from support.trainers import build, extended, logged

ROWS = COMPLETE.rows(8, longest=40)
BOTH = {"packing", "labelled_head"}


def with_lora(model):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False))


def trained(model, speedups=True, **settings):
    trainer = build(model, extended(speedups=speedups, **settings), ROWS)
    trainer.train()
    return trainer


def flat(model):
    return torch.cat([weight.detach().float().flatten() for weight in model.parameters()])


@pytest.mark.parametrize(
    ("dtype", "wrap", "settings"),
    [
        (torch.bfloat16, with_lora, {"bf16": True, "gradient_checkpointing": True}),
        (torch.bfloat16, lambda model: model, {}),
        pytest.param(torch.float16, with_lora, {}, marks=pytest.mark.exhaustive),
    ],
)
def test_half_precision_weights_train_as_without_them(dtype, wrap, settings):
    model = wrap(COMPLETE.model("llama", num_hidden_layers=3).to(dtype))
    expected, start, weights = copy.deepcopy(model), flat(model), list(model.parameters())
    assert used(trained(model, **settings)) == BOTH | ({"lean_lora"} if wrap is with_lora else set())
    trained(expected, False, **settings)
    assert (flat(model) - flat(expected)).norm() < 0.1 * (flat(expected) - start).norm()
    assert all(now is before for now, before in zip(model.parameters(), weights, strict=True))


def test_an_error_that_half_precision_would_hide_is_found():
    offer({"wrong": slightly_wrong, "right": torch.clone})
    trainer = trained(COMPLETE.model("llama").bfloat16())
    assert "it changed the result on a few examples" in trainer.plan["speed-up wrong"].reason
    assert "right" in used(trainer)
    loss = trainer.predict(ROWS[:4]).metrics["test_loss"]
    assert "changed the result" in trainer.plan["evaluation speed-up wrong"].reason
    assert loss == pytest.approx(oracle.evaluate(trainer.model, ROWS[:4]), rel=0.01)


@pytest.mark.parametrize(("dtype", "settings"), [(torch.bfloat16, {}), (torch.float32, {"bf16": True})])
def test_one_that_works_only_in_fp32_is_not_used(dtype, settings):
    def crashing(output):
        return output if output.dtype is torch.float32 else output.view(-1, 7, 7, 7)

    offer({"crashing": crashing, "garbling": lambda output: output if output.dtype is torch.float32 else -output})
    plan = trained(COMPLETE.model("llama").to(dtype), **settings).plan
    assert "it failed in the run's own precision (RuntimeError" in plan["speed-up crashing"].reason
    assert "it changed the result in the run's own precision" in plan["speed-up garbling"].reason


def test_half_precision_predictions_are_packed():
    model, examples = CLASSIFY.model("llama").bfloat16(), CLASSIFY.rows(16, longest=40)
    fast, slow = (build(model, extended(speedups=on)) for on in (True, False))
    torch.testing.assert_close(fast.predict(examples)[0], slow.predict(examples)[0], atol=0.05, rtol=0)
    assert used(fast, "evaluation speed-up ") == {"packing"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_probes_work_does_not_grow_with_the_depth(dtype, monkeypatch):
    class Custom(anychip.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).loss

    seen = []
    monkeypatch.setattr(probe, "_LARGE_MODEL", 0)
    offer({"counting": lambda output: seen.append(output.dtype) or output})
    model = COMPLETE.model("llama", num_hidden_layers=6).to(dtype)
    with mock.patch.object(fp32_probe, "widened", wraps=fp32_probe.widened) as copied:
        build(model, extended(speedups=["counting"], max_steps=1), ROWS, Custom).train()
    assert seen == [torch.float32] * 2 + [torch.bfloat16] * 2 * (dtype is torch.bfloat16) + [dtype] * 6
    sources = {call.args[0].data_ptr() for call in copied.call_args_list}
    blocks = [n for n, block in enumerate(model.model.layers) if block.mlp.up_proj.weight.data_ptr() in sources]
    assert blocks == ([0, 5] if dtype is torch.bfloat16 else [])


def test_a_large_model_that_was_probed_on_a_slice_trains_exactly(monkeypatch):
    monkeypatch.setattr(probe, "_LARGE_MODEL", 0)
    assert used(trains_like_a_plain_loop(COMPLETE.model("llama", num_hidden_layers=4), ROWS)) == BOTH


def test_without_room_for_the_copies_none_is_used(monkeypatch):
    monkeypatch.setattr(CpuBackend, "memory", lambda self: DeviceMemory(1000, 1000))
    assert used(trained(COMPLETE.model("llama").bfloat16())) == BOTH  # The host has room.
    monkeypatch.setattr(fp32_probe, "host_memory", lambda ranks: DeviceMemory(1000, 1000))
    assert "no room for" in trained(COMPLETE.model("llama").bfloat16()).plan["speed-up packing"].reason


def test_flash_attention_is_set_aside_for_the_fp32_pass(monkeypatch):
    def stand_in(module, query, *args, **keywords):
        assert query.dtype is torch.bfloat16
        return sdpa_attention_forward(module, query, *args, **keywords)

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "flash_stand_in", stand_in)
    model = COMPLETE.model("llama").bfloat16()
    model.config._attn_implementation = "flash_stand_in"
    assert used(trained(model, ["labelled_head"])) == {"labelled_head"}
    assert model.config._attn_implementation == "flash_stand_in"


def test_a_resume_in_another_precision_probes_again():
    offer({"narrow": lambda output: output if output.dtype is torch.float32 else -output})
    for steps, settings, expected in [(1, {}, "used"), (2, {"bf16": True}, "not used")]:
        args = extended(speedups=True, max_steps=steps, save_strategy="steps", save_steps=1, **settings)
        (trainer := build(COMPLETE.model("llama"), args, ROWS)).train("auto")
        assert trainer.plan["speed-up narrow"].value == expected


@pytest.mark.exhaustive
@pytest.mark.parametrize(("family", "settings"), [("llama", {}), ("gpt2", {"gradient_checkpointing": True})])
def test_compiled_blocks_need_no_new_graph_for_a_step_or_a_length(family, settings):
    graphs, counts, rows = [], [], COMPLETE.rows(48, longest=60)

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager" if settings else "eager")(graph, inputs)

    class Counting(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            counts.append(len(graphs))

    model, expected = (COMPLETE.model(family, num_hidden_layers=3) for _ in range(2))
    trainer = build(model, extended(speedups=True, torch_compile=True, **settings), rows, callbacks=[Counting])
    compile = torch.compile
    torch.compiler.reset()
    with (
        mock.patch("torch.compile", lambda module, **options: compile(module, **options | {"backend": counting})),
        torch._dynamo.config.patch(fail_on_recompile_limit_hit=True),
    ):
        trainer.train()
    assert used(trainer) >= BOTH
    assert 0 < counts[0] == counts[-1], counts
    assert logged(trainer) == pytest.approx(oracle.train(expected, rows, 4), abs=1e-5)
    oracle.assert_same_weights(model, expected)


def test_an_offer_must_say_that_it_suits_compiling():
    offer({"released": torch.clone})
    with mock.patch("torch.compile", lambda module, **_: module):
        plan = trained(COMPLETE.model("llama"), torch_compile=True).plan
        recorded = trained(COMPLETE.model("llama"), torch_compile_mode="reduce-overhead").plan
    assert plan["speed-up released"].reason == "it does not suit a compiled model"
    assert "CUDA graphs" in recorded["speedups"].reason
