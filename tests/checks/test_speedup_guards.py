"""Speed-ups step aside wherever they would change the result."""

import pytest
import torch
import transformers
from torch.nn import functional

import anychip
from support.faults import At
from support.speedups import needs_transformers_5, trains_like_a_plain_loop, used
from support.tasks import CAUSAL, CLASSIFY, COMPLETE, MASKED, TAG, Task, collate
from support.trainers import build, extended, logged

SKIP_PADDING = {"packing", "length_groups"}
ANSWER = Task("QuestionAnswering", None)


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


@pytest.mark.parametrize("speedup", ["length_groups", pytest.param("packing", marks=needs_transformers_5)])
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


class Ramping(anychip.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **_):
        output = model(**inputs)
        loss = output.loss + self.state.global_step * output.logits.square().mean()
        return (loss, output) if return_outputs else loss


@needs_transformers_5
@pytest.mark.parametrize("frozen", [False, True])
def test_a_loss_that_begins_to_read_the_padding_warns_and_gets_it(frozen):
    settings = {"learning_rate": 0.0, "max_steps": 3, "eval_on_start": True, "eval_strategy": "steps"}
    fast, slow = (
        build(TAG.model("bert"), extended(speedups=on, **settings), TAG.rows(12), Ramping, eval_dataset=TAG.rows(8))
        for on in (True, False)
    )
    fast.model.bert.requires_grad_(not frozen)
    with pytest.warns(UserWarning, match="has begun to read"):
        fast.train()
    slow.train()
    assert logged(fast)[2] == pytest.approx(logged(slow)[2], abs=1e-5)
    assert logged(fast, "eval_loss") == pytest.approx(logged(slow, "eval_loss"), abs=1e-5)


def test_a_classifiers_body_gives_any_other_caller_every_token():
    class AtAMarker(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = CLASSIFY.model("bert")

        def forward(self, input_ids, attention_mask):
            hidden = self.inner.bert(input_ids, attention_mask=attention_mask)[0]
            return {"states": hidden[torch.arange(len(hidden)), input_ids.eq(2).int().argmax(1)]}

    model, rows = AtAMarker(), [row for row in CLASSIFY.rows(30, longest=70) if len(row["input_ids"]) > 30]
    for row in rows:
        row["input_ids"][3] = 2
    fast, slow = (build(model, extended(speedups=on)).predict(rows).predictions for on in (True, False))
    torch.testing.assert_close(fast, slow, atol=1e-5, rtol=0)


def test_a_layer_that_is_replaced_later_is_called():
    model, calls = CAUSAL.model("llama"), []
    layer, forward = model.model.layers[0], model.model.layers[0].forward
    swap = At(
        "on_step_begin", 1, lambda: setattr(layer, "forward", lambda *a, **k: calls.append(1) or forward(*a, **k))
    )
    build(model, extended(speedups=True), CAUSAL.rows(8), callbacks=[swap]).train()
    assert calls


def test_registered_attention_and_full_experts_are_left_alone():
    def near(module, query, key, value, attention_mask, **_):
        distance = torch.arange(query.shape[2])[:, None] - torch.arange(key.shape[2])
        mask = (distance >= 0) & (distance < 32)
        return functional.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True).transpose(1, 2), None

    transformers.AttentionInterface.register("near", near)
    trains_like_a_plain_loop(CAUSAL.model("llama", attn_implementation="near"), CAUSAL.rows(8, longest=70))
    limited = trains_like_a_plain_loop(COMPLETE.model("phi3", expert_capacity=64), COMPLETE.rows(8))
    assert "an expert takes only" in limited.plan["speed-up length_groups"].reason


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


@pytest.mark.parametrize(
    ("task", "family", "name"),
    [(CAUSAL, "llama", "lm_head"), (MASKED, "bert", "cls"), (MASKED, "bert", "cls.predictions.transform")],
)
def test_a_later_hook_on_any_part_of_the_head_sees_every_example_and_the_plan_says_so(task, family, name):
    model, sizes = task.model(family), []
    watch = model.get_submodule(name).register_forward_hook
    hook = At("on_step_begin", 1, lambda: watch(lambda layer, inputs, output: sizes.append(len(output))))
    trainer = build(model, extended(speedups=["labelled_head"]), task.rows(8), callbacks=[hook])
    trainer.train()
    assert (sizes, trainer.plan["logits"].value) == ([4], "computed in full")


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
