"""However a step is cut into pieces, it is the step of the whole batch."""

import warnings

import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

import anychip
from support import oracle, tasks
from support.tasks import CAUSAL, CLASSIFY, COMPLETE, TAG, Stream, collate
from support.trainers import build, extended, logged, plain

CASES = [
    *[("CLASSIFY", family) for family in ("bert", "roberta", "distilbert", "llama", "gpt2")],
    ("REGRESS", "bert"),
    ("REGRESS", "llama"),
    ("MULTI_LABEL", "bert"),
    ("TAG", "bert"),
    ("MASKED", "bert"),
    ("MASKED", "distilbert"),
    ("CAUSAL", "gpt2"),
    ("CAUSAL", "llama"),
    ("COMPLETE", "gpt2"),
    ("COMPLETE", "llama"),
    ("TRANSLATE", "t5"),
]


def check(task, family, args, rows, step_rows, loss_of=oracle.own_loss, **keywords):
    trainer, expected = build(task.model(family), args, rows, **keywords), task.model(family)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The loss is taken")
        trainer.train()
    losses = oracle.train(expected, rows, step_rows, loss_of=loss_of, max_norm=args.max_grad_norm)
    oracle.assert_same_weights(trainer.model, expected)
    assert logged(trainer) == pytest.approx(losses, abs=1e-5, rel=1e-6)
    held_out = task.rows(11, seed=5)
    expected_loss = oracle.evaluate(expected, held_out, loss_of)
    assert trainer.evaluate(held_out)["eval_loss"] == pytest.approx(expected_loss, abs=1e-5, rel=1e-6)
    return trainer


@pytest.mark.parametrize(("piece_rows", "pieces"), [(12, 1), (3, 4), (1, 12)])
@pytest.mark.parametrize(("task", "family"), CASES)
def test_equals_the_whole_batch(task, family, piece_rows, pieces):
    task = getattr(tasks, task)
    args = plain(
        per_device_train_batch_size=piece_rows,
        per_device_eval_batch_size=piece_rows,
        gradient_accumulation_steps=pieces,
        max_grad_norm=3.0,
    )
    check(task, family, args, task.rows(29), 12)


def test_rows_longer_than_the_sample_that_tries_the_loss():
    check(COMPLETE, "llama", plain(gradient_accumulation_steps=2), COMPLETE.rows(16, longest=70), 8)


def test_a_first_batch_whose_rows_are_all_alike_does_not_mislead():
    rows = [row for row in CAUSAL.rows(200) if len(row["labels"]) == 6][:8] + COMPLETE.rows(8)
    trainer = build(CAUSAL.model("gpt2"), plain(gradient_accumulation_steps=2, max_steps=2), Stream(rows))
    trainer.train()
    oracle.train(expected := CAUSAL.model("gpt2"), rows, 8, shuffle=False)
    oracle.assert_same_weights(trainer.model, expected)


def test_effective_batch_size_need_not_divide():
    trainer = check(CAUSAL, "gpt2", extended(effective_batch_size=7, per_device_train_batch_size=3), CAUSAL.rows(17), 7)
    assert trainer.plan["rows per step"].value == 7


def test_a_piece_without_labels_counts_for_nothing():
    rows = TAG.rows(8)
    for index in oracle.epoch_order(8, 0)[:2]:
        rows[index]["labels"] = [-100] * len(rows[index]["labels"])
    check(TAG, "bert", plain(per_device_train_batch_size=2, gradient_accumulation_steps=4), rows, 8)


def token_losses(logits, labels):
    return cross_entropy(logits.transpose(1, 2), labels, reduction="none")


CUSTOM_LOSSES = {
    "a mean over labels": lambda logits, labels, items: token_losses(logits, labels).sum() / items,
    "a mean over rows": lambda logits, labels, items: token_losses(logits, labels).sum(1).mean() / 4,
    "a sum": lambda logits, labels, items: token_losses(logits, labels).sum() / 40,
}


@pytest.mark.parametrize("through", ["compute_loss", "compute_loss_func"])
@pytest.mark.parametrize("kind", CUSTOM_LOSSES)
def test_a_custom_loss_keeps_its_meaning(kind, through):
    def function(outputs, labels, num_items_in_batch):
        return CUSTOM_LOSSES[kind](outputs.logits, labels, num_items_in_batch)

    class Custom(anychip.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            outputs = model(**inputs)
            loss = function(outputs, labels, num_items_in_batch)
            return (loss, outputs) if return_outputs else loss

    def whole(model, batch):
        return function(model(**batch), batch["labels"], batch["labels"].ne(-100).sum())

    keywords = {"cls": Custom} if through == "compute_loss" else {"compute_loss_func": function}
    trainer = check(TAG, "bert", plain(gradient_accumulation_steps=3), TAG.rows(19), 12, whole, **keywords)
    assert trainer.plan["loss"].value == kind


def test_a_mean_over_rows_is_told_from_one_over_labels_in_pieces_of_one_row():
    def function(outputs, labels, num_items_in_batch=None):
        return (token_losses(outputs.logits, labels).sum(1) / labels.ne(-100).sum(1)).mean()

    class PerRow(anychip.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss = function(outputs := model(**inputs), inputs["labels"])
            return (loss, outputs) if return_outputs else loss

    args = plain(per_device_train_batch_size=1, per_device_eval_batch_size=1, gradient_accumulation_steps=8)
    rows = tasks.TRANSLATE.rows(16)
    check(tasks.TRANSLATE, "t5", args, rows, 8, lambda model, b: function(model(**b), b["labels"]), cls=PerRow)


def test_a_training_step_that_divides_by_the_accumulation_itself():
    class Old(anychip.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            loss = self.compute_loss(model.train(), inputs) / self.args.gradient_accumulation_steps
            self.accelerator.backward(loss)
            return loss.detach()

    check(TAG, "bert", plain(gradient_accumulation_steps=3), TAG.rows(19), 12, cls=Old)


def test_a_backward_pass_that_cannot_be_weighted_is_refused():
    def differentiated(loss):
        loss.backward()
        return loss.detach()

    class Direct(anychip.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            return differentiated(self.compute_loss(model, inputs) / self.args.gradient_accumulation_steps)

    with pytest.raises(anychip.AnychipError, match=r"accelerator\.backward"):
        build(TAG.model("bert"), plain(gradient_accumulation_steps=2), TAG.rows(8), Direct).train()


class Normalised(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 2))

    def forward(self, features, labels):
        return {"loss": cross_entropy(self.layers(features), labels)}


def test_a_loss_that_depends_on_the_whole_batch_is_reported_and_the_trial_leaves_no_trace():
    rows = [{"features": torch.randn(3).tolist(), "labels": index % 2} for index in range(16)]
    trainer = build(Normalised(), plain(per_device_train_batch_size=8, gradient_accumulation_steps=2), rows)
    with pytest.warns(UserWarning, match="depends on the whole batch"):
        trainer.train()
    assert trainer.model.layers[1].num_batches_tracked == 2


def weighted(scores, labels, **settings):
    return cross_entropy(scores.flatten(0, -2), labels.flatten(), **settings)


def with_last_tokens(rows, token):
    return [{name: [*row[name], 1 if name == "attention_mask" else token] for name in row} for row in rows]


ONE_RARE = torch.ones(tasks.VOCABULARY).index_fill(0, torch.tensor(2), 10)
CLASS_WEIGHTS = {
    "a class that the first rows lack": (
        (CLASSIFY, "bert"),
        [{**row, "labels": 2 * (n % 6 == 5)} for n, row in enumerate(CLASSIFY.rows(19))],
        lambda logits, labels: weighted(logits, labels, weight=ONE_RARE[:3]),
    ),
    "tags": ((TAG, "bert"), TAG.rows(19), lambda logits, labels: weighted(logits, labels, weight=ONE_RARE[:3])),
    "an end token beyond the sample": (
        (CAUSAL, "llama"),
        with_last_tokens([row for row in CAUSAL.rows(60, longest=70) if len(row["labels"]) > 34][:19], 2),
        lambda logits, labels: weighted(logits[:, :-1], labels[:, 1:], weight=ONE_RARE),
    ),
    "an ignored class": (
        (CLASSIFY, "bert"),
        CLASSIFY.rows(19),
        lambda logits, labels: weighted(logits, labels, ignore_index=1),
    ),
}


@pytest.mark.parametrize("piece_rows", [1, 4])
@pytest.mark.parametrize("case", CLASS_WEIGHTS)
def test_class_weights_keep_their_meaning(case, piece_rows):
    model, rows, loss = CLASS_WEIGHTS[case]
    sizes = {"per_device_train_batch_size": piece_rows, "per_device_eval_batch_size": piece_rows}
    args, function = plain(**sizes, gradient_accumulation_steps=12 // piece_rows), lambda o, y, **_: loss(o.logits, y)
    check(*model, args, rows, 12, lambda m, batch: function(m(**batch), batch["labels"]), compute_loss_func=function)


@pytest.mark.parametrize("least", [0, 1])
def test_class_weights_that_follow_the_batch_are_reported(least):
    def function(outputs, labels, **_):
        return weighted(outputs.logits, labels, weight=1 / labels.bincount(minlength=8).clamp(min=least))

    rows = [{**row, "labels": n % 8} for n, row in enumerate(CLASSIFY.rows(24))]
    model, args = CLASSIFY.model("bert", num_labels=8), plain(gradient_accumulation_steps=3)
    trainer = build(model, args, rows, compute_loss_func=function)
    with pytest.warns(UserWarning, match="depends on the whole batch"):
        assert "skipped_steps" not in trainer.train().metrics
    assert 0 < trainer.evaluate(rows)["eval_loss"] < 10


@pytest.mark.filterwarnings("error:The loss is taken")
def test_a_compiled_loss_is_not_compiled_for_the_trial():
    graphs = []
    loss = torch.compile(lambda s, y: cross_entropy(s, y), backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    args, rows = plain(gradient_accumulation_steps=2), [{"input_ids": [3, n + 4], "labels": n % 3} for n in range(8)]
    build(CLASSIFY.model("bert"), args, rows, compute_loss_func=lambda o, y, **_: loss(o.logits, y)).train()
    assert len(graphs) == 1


@pytest.mark.filterwarnings("error:The loss is taken")
def test_the_padding_token_in_rows_without_padding_is_not_taken_for_it():
    rows = [{"input_ids": [0, *row["input_ids"], 0], "labels": row["labels"]} for row in CLASSIFY.rows(4)]
    trainer = build(CLASSIFY.model("bert"), plain(per_device_train_batch_size=1, gradient_accumulation_steps=4), rows)
    trainer.train()
    assert "reproduces the full-batch gradient" in trainer.plan["loss"].reason


def test_labels_that_are_padded_with_an_ignored_token():
    def padding(rows):
        return {**(batch := collate(rows)), "labels": batch["labels"].clamp(min=0)}

    def function(outputs, labels, **_):
        return weighted(outputs.logits, labels, ignore_index=0)

    trainers = []
    for piece_rows in (8, 2):
        args = plain(per_device_train_batch_size=piece_rows, gradient_accumulation_steps=8 // piece_rows)
        trainers.append(build(TAG.model("bert"), args, TAG.rows(16), data_collator=padding, compute_loss_func=function))
        trainers[-1].train()
    oracle.assert_same_weights(*(trainer.model for trainer in trainers))


def test_a_loss_that_logs_does_not_log_the_trial():
    class Logging(anychip.Trainer):
        def compute_loss(self, model, inputs, **_):
            loss = model(**inputs).loss
            self.log({"own": loss.item()})
            return loss

    trainer = build(CLASSIFY.model("bert"), plain(gradient_accumulation_steps=2), CLASSIFY.rows(8), Logging)
    trainer.train()
    assert len(logged(trainer, "own")) == 2


def test_trying_the_loss_changes_neither_dropout_nor_its_draws():
    rows = CLASSIFY.rows(16)
    trainers = []
    for cls in (transformers.Trainer, None):
        trainers.append(build(CLASSIFY.model("bert", 0.3), plain(gradient_accumulation_steps=2), rows, cls))
        trainers[-1].model_accepts_loss_kwargs = False  # With equal pieces, this makes the stock Trainer right.
        trainers[-1].train()
    oracle.assert_same_weights(trainers[1].model, trainers[0].model, 1e-6)


def test_noise_that_is_not_dropout_does_not_hide_the_weighting():
    trainer = build(CAUSAL.model("llama"), plain(gradient_accumulation_steps=2, neftune_noise_alpha=9), CAUSAL.rows(8))
    trainer.train()
    assert trainer.plan["loss"].value == "a mean over predicted tokens"
    assert "reproduces the full-batch gradient" in trainer.plan["loss"].reason


def test_length_grouping_does_not_depend_on_the_pieces():
    models = []
    for piece_rows in (6, 4):
        args = extended(effective_batch_size=6, per_device_train_batch_size=piece_rows, group_by_length=True)
        trainer = build(CLASSIFY.model("bert"), args, CLASSIFY.rows(60), data_collator=collate)
        trainer.train()
        models.append(trainer.model)
    oracle.assert_same_weights(*models)


def test_the_trial_leaves_sparse_attention_on():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.BigBirdConfig(vocab_size=48, block_size=8, num_random_blocks=1, **sizes)
    model, rows = transformers.BigBirdForSequenceClassification(config), [{"input_ids": [3] * 96, "labels": 1}] * 8
    build(model, plain(gradient_accumulation_steps=2), rows).train()
    assert model.bert.attention_type == "block_sparse"
