"""Speed-ups give the plain loop's gradients, or step aside."""

import copy
import itertools
import random

import peft
import pytest
import torch
import transformers
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import anychip
from anychip.portable.speedups import labelled_head
from anychip.portable.speedups.bodies import groups
from anychip_cpu import dropout, products
from support import oracle
from support.faults import At, fits
from support.tasks import CAUSAL, CLASSIFY, COMPLETE, MASKED, TAG, TRANSLATE, Stream, Task, collate
from support.trainers import ADAMW, build, extended, logged

SKIP_PADDING = {"packing", "length_groups"}
ANSWER = Task("QuestionAnswering", None)


def used(trainer, prefix="speed-up "):
    found = {name.removeprefix(prefix): made for name, made in trainer.plan.items() if name.startswith(prefix)}
    return {name for name, made in found.items() if made.value == "used"} - {"keep_memory", "cheap_dropout"}


def trains_like_a_plain_loop(model, rows, collator=collate, loss_of=None, speedups=True, **settings):
    """Two steps, of which the first is the one that is tried."""

    class Custom(anychip.Trainer):
        def compute_loss(self, model, inputs, **_):
            return loss_of(model, inputs)

    expected, half = copy.deepcopy(model).train(), len(rows) // 2
    optimizer = torch.optim.SGD(expected.parameters(), oracle.LEARNING_RATE)
    for step in (rows[:half], rows[half:]):
        (loss_of or oracle.own_loss)(expected, collator(step)).backward()
        optimizer.step()
        optimizer.zero_grad()
    args = extended(speedups=speedups, max_steps=2, remove_unused_columns=False, effective_batch_size=half, **settings)
    args.per_device_train_batch_size = settings.get("per_device_train_batch_size", half)
    trainer = build(model, args, Stream(rows), Custom if loss_of else None, data_collator=collator)
    trainer.train()
    oracle.assert_same_weights(model, expected)
    return trainer


@pytest.mark.parametrize(
    ("task", "family", "expected"),
    [
        (CLASSIFY, "bert", {"packing"}),
        (TAG, "roberta", {"packing"}),
        (CLASSIFY, "distilbert", {"packing"}),
        (MASKED, "bert", {"packing", "labelled_head"}),
        (COMPLETE, "gpt2", {"packing", "labelled_head", "fused_gelu"}),
        (CAUSAL, "llama", {"packing", "labelled_head"}),
        (CLASSIFY, "qwen3", {"packing"}),
        (COMPLETE, "phi3", {"length_groups", "labelled_head"}),
        (TRANSLATE, "t5", {"length_groups"}),
    ],
)
def test_the_gradients_are_the_same_with_less_work(task, family, expected):
    model, rows = task.model(family), task.rows(32, longest=70)
    before = {module: set(vars(module)) for module in model.modules()}
    trainer = trains_like_a_plain_loop(model, rows)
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


def test_lora_activation_checkpointing_accumulation_and_running_out_of_memory():
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False)
    model = fits(peft.get_peft_model(COMPLETE.model("llama"), lora), lambda ids: len(ids) != 6)
    settings = {"gradient_checkpointing": True, "auto_find_batch_size": True, "per_device_train_batch_size": 6}
    trainer = trains_like_a_plain_loop(model, COMPLETE.rows(16), **settings)
    assert (used(trainer), trainer.plan["rows per training pass"].value) == ({"packing", "labelled_head"}, 3)


def mean_pooling(masked):
    def loss(model, batch):
        hidden = model.bert(batch["input_ids"], attention_mask=batch["attention_mask"])[0]
        mask = batch["attention_mask"][..., None] if masked else torch.ones_like(hidden)
        return functional.cross_entropy(model.classifier((hidden * mask).sum(1) / mask.sum(1)), batch["labels"])

    return loss


def pooling_unit_vectors(model, batch):
    hidden = model.bert(batch["input_ids"], attention_mask=batch["attention_mask"])[0]
    units = hidden / hidden.norm(dim=-1, keepdim=True) * batch["attention_mask"][..., None]
    return functional.cross_entropy(model.classifier(units.mean(1)), batch["labels"])


def with_negatives(model, batch):
    logits = model(**batch).logits
    return functional.cross_entropy(logits @ logits.T, torch.arange(len(logits)))


def class_weighted(model, batch):
    return functional.cross_entropy(model(**batch).logits, batch["labels"], torch.tensor([1.0, 5.0, 0.2]))


def by_rows(model, batch):
    losses = functional.cross_entropy(model(**batch).logits.transpose(1, 2), batch["labels"], reduction="none")
    return (losses.sum(1) / batch["labels"].ne(-100).sum(1)).mean()


def with_batch_norm():
    model = CLASSIFY.model("bert")
    layer = model.bert.encoder.layer[0].intermediate
    layer.dense = torch.nn.Sequential(layer.dense, AcrossTokens(24))
    return model


class AcrossTokens(torch.nn.BatchNorm1d):
    def forward(self, hidden):
        return super().forward(hidden.flatten(0, -2)).view_as(hidden)


def labelling_padding(rows):
    batch = collate(rows)
    return {**batch, "labels": batch["input_ids"]}


def padding_left(rows):
    return {n: v.flip(1) for n, v in collate([{n: v[::-1] for n, v in row.items()} for row in rows]).items()}


def answering(rows):
    batch = collate([{**row, "labels": 0} for row in rows])
    return {"start_positions": batch.pop("labels"), "end_positions": batch["attention_mask"].sum(1) - 1, **batch}


def convbert():
    sizes = {"hidden_size": 16, "embedding_size": 16, "num_attention_heads": 4, "intermediate_size": 16}
    still = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "initializer_range": 0.2}
    config = transformers.ConvBertConfig(vocab_size=48, num_hidden_layers=1, num_labels=3, **sizes, **still)
    return transformers.ConvBertForSequenceClassification(config)


WRONG = {
    "BatchNorm": (with_batch_norm, CLASSIFY, {}),
    "a router's loss": (lambda: CAUSAL.model("mixtral", output_router_logits=True), CAUSAL, {}),
    "unmasked pooling": (lambda: TAG.model("bert"), CLASSIFY, {"loss_of": mean_pooling(masked=False)}),
    "question answering": (lambda: ANSWER.model("bert"), CLASSIFY, {"collator": answering}),
    "ConvBERT": (convbert, CLASSIFY, {}),
    "labelled padding": (lambda: CAUSAL.model("gpt2"), CAUSAL, {"collator": labelling_padding}),
    "left padding": (lambda: CAUSAL.model("gpt2"), CAUSAL, {"collator": padding_left}),
}


@pytest.mark.parametrize("case", WRONG)
def test_padding_is_computed_where_it_matters(case):
    model, task, keywords = WRONG[case]
    assert not used(trains_like_a_plain_loop(model(), task.rows(16, longest=40), **keywords)) & SKIP_PADDING


@pytest.mark.parametrize("speedup", sorted(SKIP_PADDING))
@pytest.mark.parametrize(
    ("model", "task", "loss"),
    [
        (CLASSIFY, CLASSIFY, with_negatives),
        (CLASSIFY, CLASSIFY, class_weighted),
        (TAG, TAG, by_rows),
        (TAG, CLASSIFY, mean_pooling(masked=True)),
        (TAG, CLASSIFY, pooling_unit_vectors),
    ],
)
def test_a_loss_of_the_whole_batch_still_sees_the_whole_batch(model, task, loss, speedup):
    trainer = trains_like_a_plain_loop(model.model("bert"), task.rows(24, longest=70), loss_of=loss, speedups=[speedup])
    assert used(trainer) == {speedup}


@pytest.mark.parametrize("later", [labelling_padding, padding_left])
def test_a_later_batch_that_is_padded_otherwise_is_computed_in_full(later):
    rows = CAUSAL.rows(16)
    trainer = trains_like_a_plain_loop(CAUSAL.model("gpt2"), rows, lambda b: (later if b == rows[8:] else collate)(b))
    assert ("packing" in used(trainer), trainer.plan["speed-ups held back"].value) == (True, "1 batches")


def test_a_loss_that_begins_to_read_the_padding_warns_and_gets_it():
    class Ramping(anychip.Trainer):
        def compute_loss(self, model, inputs, **_):
            output = model(**inputs)
            return output.loss + self.state.global_step * output.logits.square().mean()

    settings = {"learning_rate": 0.0, "max_steps": 3}
    fast, slow = (
        build(TAG.model("bert"), extended(speedups=on, **settings), TAG.rows(12), Ramping) for on in (True, False)
    )
    with pytest.warns(UserWarning, match="has begun to read"):
        fast.train()
    slow.train()
    assert logged(fast)[2] == pytest.approx(logged(slow)[2], abs=1e-5)


@pytest.mark.parametrize("name", ["model.layers.0", "lm_head"])
def test_a_hook_that_is_added_later_sees_the_usual_shapes(name):
    model, shapes = CAUSAL.model("llama"), []
    hook = At(
        "on_step_begin",
        1,
        lambda: model.get_submodule(name).register_forward_hook(lambda *a: shapes.append(a[2].shape)),
    )
    build(model, extended(speedups=True), CAUSAL.rows(8), callbacks=[hook]).train()
    assert [(len(shape), shape[0], shape[-1]) for shape in shapes] == [(3, 4, 48 if name == "lm_head" else 16)]


def test_the_hooks_of_autocast_do_not_bring_the_logits_back():
    model, widths = CAUSAL.model("llama"), []
    model.lm_head.forward = lambda hidden: widths.append(hidden.shape[1]) or hidden @ model.lm_head.weight.T
    trainer = build(model, extended(speedups=True, bf16=True), CAUSAL.rows(4))
    trainer.train()
    assert ("labelled_head" in used(trainer), len(widths)) == (True, 1)  # The trial's plain pass.


def test_a_tied_weight_gets_its_gradient_without_a_copy(monkeypatch):
    made, kept, backward = [], [], labelled_head._HeadAndLoss.backward

    def noting(context, factor):
        made.append(context.gradients[1].data_ptr())
        return backward(context, factor)

    monkeypatch.setattr(labelled_head._HeadAndLoss, "backward", staticmethod(noting))
    model = CAUSAL.model("gpt2")
    look = At("on_pre_optimizer_step", 0, lambda: kept.append(model.lm_head.weight.grad.data_ptr()))
    build(model, extended(speedups=True), CAUSAL.rows(4), callbacks=[look]).train()
    assert kept == made[-1:] != []


def test_models_that_change_with_the_width_of_a_batch():
    rope = {"type": "longrope", "short_factor": [1.0] * 2, "long_factor": [4.0] * 2}
    model = CAUSAL.model("phi3", max_position_embeddings=128, original_max_position_embeddings=40, rope_scaling=rope)
    trains_like_a_plain_loop(model, CAUSAL.rows(32, longest=70))
    sparse = transformers.AutoConfig.for_model(
        "big_bird",
        vocab_size=48,
        hidden_size=12,
        intermediate_size=8,
        num_hidden_layers=1,
        block_size=4,
        num_random_blocks=1,
        num_labels=3,
    )
    model = transformers.BigBirdForSequenceClassification(sparse)
    build(model, extended(speedups=True), CLASSIFY.rows(4, longest=70)).train()
    assert model.bert.attention_type == "block_sparse"


def test_what_a_short_trial_could_not_show_is_not_left_to_it():
    sizes = {"vocab_size": 48, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 4}
    windowed = transformers.MistralConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, sliding_window=30)
    trains_like_a_plain_loop(transformers.MistralForCausalLM(windowed), CAUSAL.rows(8, longest=70))
    capped = transformers.Gemma2Config(**sizes, num_attention_heads=4, num_key_value_heads=2)
    trainer = trains_like_a_plain_loop(transformers.Gemma2ForCausalLM(capped), CAUSAL.rows(8))
    assert "changes its logits" in trainer.plan["speed-up labelled_head"].reason


@pytest.mark.parametrize(
    ("task", "family"), [(CLASSIFY, "bert"), (CLASSIFY, "distilbert"), (CAUSAL, "gpt2"), (CAUSAL, "llama")]
)
def test_dropout_is_applied_in_the_same_places(task, family, monkeypatch):
    """The trial turns dropout off. Here a factor stands in for it, which shows wherever it is left out."""
    monkeypatch.setattr(functional, "dropout", lambda x, p=0.5, training=True, inplace=False: x * (1 - p * training))
    model = task.model(family, 0.3, attn_implementation="eager")
    assert used(trains_like_a_plain_loop(model, task.rows(16), speedups=["packing"])) == {"packing"}


@pytest.mark.parametrize(
    ("task", "family", "expected"),
    [(CLASSIFY, "bert", {"packing"}), (CLASSIFY, "phi3", {"length_groups"}), (TAG, "bert", set())],
)
def test_predictions_are_the_same(task, family, expected):
    model, rows = task.model(family), task.rows(40, longest=70)
    fast, slow = (build(model, extended(speedups=on, per_device_eval_batch_size=16)) for on in (True, False))
    torch.testing.assert_close(fast.predict(rows).predictions, slow.predict(rows).predictions, atol=1e-5, rtol=0)
    assert used(fast, "evaluation speed-up ") == expected


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_training_and_evaluation_in_turns(family):
    rows, model, expected = COMPLETE.rows(12), COMPLETE.model(family), COMPLETE.model(family)
    args = extended(speedups=True, eval_on_start=True, eval_strategy="steps", eval_steps=1)
    trainer = build(model, args, rows, eval_dataset=rows)
    trainer.train()
    oracle.train(expected, rows, 4)
    oracle.assert_same_weights(model, expected)
    assert used(trainer) & used(trainer, "evaluation speed-up ") >= {"packing", "labelled_head"}


def test_a_language_models_evaluation_loss_is_the_same():
    model, rows = COMPLETE.model("gpt2"), COMPLETE.rows(20)
    trainer = build(model, extended(speedups=True))
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(oracle.evaluate(model, rows), abs=1e-5)
    assert used(trainer, "evaluation speed-up ") >= {"packing", "labelled_head"}


def test_an_evaluation_in_the_middle_of_a_step_leaves_its_gradients():
    model, expected, rows = CLASSIFY.model("bert"), CLASSIFY.model("bert"), CLASSIFY.rows(8)
    trainer = build(model, extended(speedups=True), rows)
    trainer.add_callback(At("on_pre_optimizer_step", 1, lambda: trainer.evaluate(rows * 2)))
    trainer.train()
    oracle.train(expected, rows, 4)
    oracle.assert_same_weights(model, expected)


def test_a_run_that_was_too_short_for_them_can_be_resumed_with_them():
    for settings in ({"max_steps": 1}, {"max_steps": 2, "speedups": True}):
        args = extended(save_strategy="steps", save_steps=1, **settings)
        trainer = build(CLASSIFY.model("bert", vocab_size=70_000), args, CLASSIFY.rows(8))
        trainer.train("auto")
    assert used(trainer) == {"packing"}


def test_a_resume_is_exact_with_dropout_and_recomputed_activations():
    settings = {**ADAMW, "speedups": True, "save_strategy": "steps", "save_steps": 2, "gradient_checkpointing": True}
    rows = COMPLETE.rows(64, longest=70)
    runs = [
        build(COMPLETE.model("gpt2", 0.2), extended(**settings, per_device_train_batch_size=16), rows) for _ in "12"
    ]
    runs[0].train()
    runs[1].train("out/checkpoint-2")
    oracle.assert_same_weights(runs[1].model, runs[0].model, 0)
    stored = build(COMPLETE.model("gpt2", 0.2), extended(**ADAMW, speedups=True, per_device_train_batch_size=16), rows)
    stored.train()
    assert logged(runs[1]) == logged(runs[0]) == pytest.approx(logged(stored), abs=1e-5)


@pytest.mark.parametrize(
    ("vocabulary", "rows", "reason"), [(48, 200, "too small to gain"), (70_000, 4, "too short"), (70_000, 200, "real")]
)
def test_unasked_they_are_used_where_they_pay(vocabulary, rows, reason):
    args = extended(per_device_train_batch_size=100)
    trainer = build(CLASSIFY.model("bert", vocab_size=vocabulary), args, CLASSIFY.rows(rows))
    trainer.train()
    assert reason in trainer.plan["speed-up packing"].reason


def test_names_are_checked_and_one_that_is_not_used_warns():
    with pytest.raises(anychip.AnychipError, match="'paking'.*Did you mean 'packing'"):
        anychip.Runtime(speedups=["paking"])
    with pytest.warns(UserWarning, match="'labelled_head' is not used: the model is not one of"):
        build(CLASSIFY.model("bert"), extended(speedups="packing,labelled_head"), CLASSIFY.rows(4)).train()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_blocked_products_of_both_layouts(family, monkeypatch):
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


def test_groups_are_the_cheapest_of_all_cuts():
    rng = random.Random(0)
    for _ in range(30):
        lengths, overhead = sorted((rng.randint(1, 30) for _ in range(7)), reverse=True), rng.randint(0, 60)
        every = [[0, *(n for n in range(1, 7) if bits >> n - 1 & 1), 7] for bits in range(64)]
        costs = [sum(overhead + (b - a) * lengths[a] for a, b in itertools.pairwise(cuts)) for cuts in every]
        found = groups(lengths, float, overhead)
        assert [row for group in found for row in group] == list(range(7))
        assert sum(overhead + len(group) * lengths[group.start] for group in found) == min(costs)
