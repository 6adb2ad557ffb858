"""Speed-ups give the plain loop's gradients, with less work."""

import itertools
import random
from unittest import mock

import peft
import pytest
import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import anychip
from anychip.contracts import Pass
from anychip.portable.speedups.bodies import groups
from anychip_cpu import dropout, products
from support import oracle
from support.faults import At, fits
from support.speedups import PACKING_OR_GROUPS, needs_transformers_5, trains_like_a_plain_loop, used
from support.tasks import CAUSAL, CLASSIFY, COMPLETE, MASKED, TAG, TRANSLATE
from support.trainers import ADAMW, build, extended, logged


@pytest.mark.parametrize(
    ("task", "family", "expected"),
    [
        (CLASSIFY, "bert", {PACKING_OR_GROUPS}),
        (TAG, "roberta", {PACKING_OR_GROUPS}),
        (CLASSIFY, "distilbert", {PACKING_OR_GROUPS}),
        (MASKED, "bert", {PACKING_OR_GROUPS, "labelled_head"}),
        (COMPLETE, "gpt2", {"packing", "labelled_head", "fused_gelu"}),
        (CAUSAL, "llama", {"packing", "labelled_head"}),
        (CLASSIFY, "qwen3", {"packing"}),
        (COMPLETE, "phi3", {"packing", "labelled_head"}),
        (TRANSLATE, "t5", {PACKING_OR_GROUPS, "labelled_head"}),
    ],
)
def test_the_gradients_are_the_same_with_less_work(task, family, expected):
    model, examples = task.model(family), task.rows(32, longest=70)
    before = {module: set(vars(module)) for module in model.modules()}
    trainer = trains_like_a_plain_loop(model, examples)
    assert used(trainer) == expected
    assert {module: set(vars(module)) for module in model.modules()} == before
    assert functional.dropout.__module__ == "torch.nn.functional"

    def work(speedups):
        with FlopCounterMode(display=False) as counter:
            args = extended(speedups=speedups, per_device_train_batch_size=32)
            build(model, args, task.rows(64, longest=70)).train()
        return counter.get_total_flops()

    if family in ("distilbert", "phi3"):
        assert work(True) < 0.9 * work(False)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_last_layer_runs_only_where_the_head_reads_it(family, monkeypatch):
    model, examples, sizes = COMPLETE.model(family), COMPLETE.rows(4, longest=40), []
    kind = next(type(module) for name, module in model.named_modules() if name.endswith(".mlp"))
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda self, hidden: sizes.append(hidden.shape[1]) or forward(self, hidden))
    build(model, extended(speedups=True), examples).train()
    predicted = sum(label != -100 for example in examples for label in example["labels"][1:])
    assert sizes[-2:] == [sum(len(example["labels"]) for example in examples), predicted]


def test_lora_activation_checkpointing_accumulation_and_running_out_of_memory():
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False)
    model = fits(peft.get_peft_model(COMPLETE.model("llama"), lora), lambda ids: len(ids) != 6)
    settings = {"gradient_checkpointing": True, "auto_find_batch_size": True, "per_device_train_batch_size": 6}
    trainer = trains_like_a_plain_loop(model, COMPLETE.rows(16), **settings)
    assert used(trainer) == {"packing", "labelled_head", "lean_lora"}
    assert trainer.plan["rows per training pass"].value == 3


@needs_transformers_5
@pytest.mark.parametrize(
    ("task", "family"), [(CLASSIFY, "bert"), (CLASSIFY, "distilbert"), (CAUSAL, "gpt2"), (CAUSAL, "llama")]
)
def test_dropout_is_applied_in_the_same_places(task, family, monkeypatch):
    """The probe turns dropout off. Here a factor stands in for it, which shows wherever it is left out."""
    monkeypatch.setattr(functional, "dropout", lambda x, p=0.5, training=True, inplace=False: x * (1 - p * training))
    model = task.model(family, 0.3, attn_implementation="eager")
    assert used(trains_like_a_plain_loop(model, task.rows(16), speedups=["packing"])) == {"packing"}


@pytest.mark.parametrize(
    ("task", "family", "expected"),
    [(CLASSIFY, "bert", {PACKING_OR_GROUPS}), (CLASSIFY, "phi3", {"packing"}), (TAG, "bert", set())],
)
def test_predictions_are_the_same(task, family, expected):
    model, examples = task.model(family), task.rows(40, longest=70)
    fast, slow = (build(model, extended(speedups=on, per_device_eval_batch_size=16)) for on in (True, False))
    torch.testing.assert_close(
        fast.predict(examples).predictions, slow.predict(examples).predictions, atol=1e-5, rtol=0
    )
    assert used(fast, "evaluation speed-up ") == expected


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_training_and_evaluation_in_turns(family):
    examples, model, expected = COMPLETE.rows(12), COMPLETE.model(family), COMPLETE.model(family)
    args = extended(speedups=True, eval_on_start=True, eval_strategy="steps", eval_steps=1)
    trainer = build(model, args, examples, eval_dataset=examples)
    trainer.train()
    oracle.train(expected, examples, 4)
    oracle.assert_same_weights(model, expected)
    assert used(trainer) & used(trainer, "evaluation speed-up ") >= {"packing", "labelled_head"}


def test_a_language_models_evaluation_loss_is_the_same():
    model, examples = COMPLETE.model("gpt2"), COMPLETE.rows(20)
    trainer = build(model, extended(speedups=True))
    assert trainer.evaluate(examples)["eval_loss"] == pytest.approx(oracle.evaluate(model, examples), abs=1e-5)
    assert used(trainer, "evaluation speed-up ") >= {"packing", "labelled_head"}


def test_an_evaluation_in_the_middle_of_a_step_leaves_its_gradients():
    model, expected, examples = CLASSIFY.model("bert"), CLASSIFY.model("bert"), CLASSIFY.rows(8)
    trainer = build(model, extended(speedups=True), examples)
    trainer.add_callback(At("on_pre_optimizer_step", 1, lambda: trainer.evaluate(examples * 2)))
    trainer.train()
    oracle.train(expected, examples, 4)
    oracle.assert_same_weights(model, expected)


def test_a_run_that_was_too_short_for_them_can_be_resumed_with_them():
    for settings in ({"max_steps": 1}, {"max_steps": 2, "speedups": True}):
        args = extended(save_strategy="steps", save_steps=1, **settings)
        trainer = build(CLASSIFY.model("llama", vocab_size=70_000), args, CLASSIFY.rows(8))
        trainer.train("auto")
    assert used(trainer) == {"packing"}


def test_a_resume_is_exact_with_dropout_and_recomputed_activations():
    settings = {**ADAMW, "speedups": True, "save_strategy": "steps", "save_steps": 2, "gradient_checkpointing": True}
    examples = COMPLETE.rows(64, longest=70)
    runs = [
        build(COMPLETE.model("gpt2", 0.2), extended(**settings, per_device_train_batch_size=16), examples) for _ in "12"
    ]
    runs[0].train()
    runs[1].train("out/checkpoint-2")
    oracle.assert_same_weights(runs[1].model, runs[0].model, 0)
    stored = build(
        COMPLETE.model("gpt2", 0.2), extended(**ADAMW, speedups=True, per_device_train_batch_size=16), examples
    )
    stored.train()
    assert logged(runs[1]) == logged(runs[0]) == pytest.approx(logged(stored), abs=1e-5)


@pytest.mark.parametrize(
    ("vocabulary", "examples", "reason"),
    [(48, 200, "too small to gain"), (70_000, 4, "too short"), (70_000, 200, "real")],
)
def test_unasked_they_are_used_where_they_pay(vocabulary, examples, reason):
    args = extended(per_device_train_batch_size=100)
    trainer = build(CLASSIFY.model("llama", vocab_size=vocabulary), args, CLASSIFY.rows(examples))
    trainer.train()
    assert reason in trainer.plan["speed-up packing"].reason


def test_names_are_checked_and_one_that_is_not_used_warns():
    with pytest.raises(anychip.AnychipError, match="'paking'.*Did you mean 'packing'"):
        anychip.Runtime(speedups=["paking"])
    with pytest.warns(UserWarning, match="'labelled_head' is not used: the model is not one of"):
        build(CLASSIFY.model("bert"), extended(speedups="packing,labelled_head"), CLASSIFY.rows(4)).train()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("has_avx512", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_blocked_products_of_both_layouts(family, has_avx512, monkeypatch):
    monkeypatch.setattr(products, "_HAS_AVX512", has_avx512)
    for name, value in {"_SMALLEST_MATRIX": 1, "_COLUMNS": 7, "create": lambda _: products.BlockedProducts()}.items():
        monkeypatch.setattr(products, name, value)
    model = COMPLETE.model(family)
    next(weight for name, weight in model.named_parameters() if "mlp" in name).requires_grad_(False)
    assert "blocked_products" in used(trains_like_a_plain_loop(model, COMPLETE.rows(16, longest=40)))


def test_cheap_dropout_has_the_rate_and_the_mean():
    torch.manual_seed(0)
    first, second = (dropout.dropout(None, torch.ones(500, 2001), 0.1) for _ in "12")
    assert first.eq(0).float().mean() == pytest.approx(0.1, abs=2e-3)
    assert first.mean() == pytest.approx(1, abs=2e-3)
    assert (first.eq(0) & second.eq(0)).float().mean() == pytest.approx(0.01, abs=1e-3)


def test_groups_are_the_cheapest_of_all_splits():
    rng = random.Random(0)
    for _ in range(30):
        lengths, overhead = sorted((rng.randint(1, 30) for _ in range(7)), reverse=True), rng.randint(0, 60)
        every = [[0, *(n for n in range(1, 7) if bits >> n - 1 & 1), 7] for bits in range(64)]
        costs = [sum(overhead + (b - a) * lengths[a] for a, b in itertools.pairwise(bounds)) for bounds in every]
        found = groups(lengths, float, overhead)
        assert [index for group in found for index in group] == list(range(7))
        assert sum(overhead + len(group) * lengths[group.start] for group in found) == min(costs)


@pytest.mark.parametrize("size", [1, 400])
def test_blocked_products_with_a_bias_that_is_broadcast(size):
    left, right, bias = torch.randn(64, 300), torch.randn(300, 400), torch.randn(1).expand(size)
    with products.BlockedProducts().for_pass(Pass(may_skip_padding=False)):
        found = torch.addmm(bias, left, right)
    torch.testing.assert_close(found, torch.addmm(bias, left, right), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("has_avx512", [False, True])
@pytest.mark.parametrize("columns", [5, 30])
def test_blocked_products_into_a_buffer(has_avx512, columns, monkeypatch):
    """TRL's loss writes each chunk of logits into a slice of one buffer."""
    for name, value in {"_HAS_AVX512": has_avx512, "_SMALLEST_MATRIX": 1, "_COLUMNS": 7}.items():
        monkeypatch.setattr(products, name, value)
    monkeypatch.setattr(products, "_multiply", multiply := mock.Mock(wraps=products._multiply))
    left, right, buffer = torch.randn(40, 8), torch.randn(columns, 8).t(), torch.zeros(50, 32)
    with products.BlockedProducts().for_pass(Pass(may_skip_padding=False)), torch.no_grad():
        part = buffer[:40, :columns]
        assert torch.mm(left, right, out=part) is part
        resized = torch.mm(left, right, out=torch.empty(0))
    assert multiply.call_count == 1
    torch.testing.assert_close(resized, left @ right)
    torch.testing.assert_close(buffer, functional.pad(resized, (0, 32 - columns, 0, 10)))
