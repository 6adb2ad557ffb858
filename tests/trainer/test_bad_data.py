import math

import datasets
import pytest
import torch
import transformers

from anychip import AnychipError
from anychip.checks.weighting import unlabelled
from support import oracle
from support.tasks import CAUSAL, CLASSIFY, Stream
from support.trainers import Events, build, logged, plain

STOCK_COLLATOR = {"data_collator": transformers.default_data_collator}


class Lazy(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


def labelled(labels, column="label"):
    return [{"input_ids": [3, 4, 5], column: label} for label in labels]


def without_labels(rows):
    return [{**row, "labels": [-100] * len(row["labels"])} for row in rows]


@pytest.mark.parametrize("kind", [list, Stream, datasets.Dataset.from_list])
def test_an_empty_set_is_named(kind):
    trainer = build(CLASSIFY.model("bert"), plain(max_steps=1), kind([]), eval_dataset=kind([]))
    for call, name in ((trainer.train, "training"), (trainer.evaluate, "evaluation")):
        with pytest.raises(AnychipError, match=f"The {name} set is empty"):
            call()
    with pytest.raises(AnychipError, match="The test set is empty"):
        trainer.predict(kind([]))


def test_an_empty_evaluation_set_is_found_before_training():
    trainer = build(CLASSIFY.model("bert"), plain(eval_strategy="epoch"), CLASSIFY.rows(4), eval_dataset={"dev": []})
    with pytest.raises(AnychipError, match="evaluation set 'dev' is empty"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_bad_evaluation_labels_are_found_before_training():
    args = plain(eval_strategy="epoch")
    trainer = build(CLASSIFY.model("bert"), args, labelled([0]), eval_dataset=labelled([7]), **STOCK_COLLATOR)
    with pytest.raises(AnychipError, match="holds the label 7"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_a_set_that_drop_last_would_empty():
    with pytest.raises(AnychipError, match="fewer examples than one step of 4"):
        build(CLASSIFY.model("bert"), plain(dataloader_drop_last=True), CLASSIFY.rows(3)).train()


@pytest.mark.parametrize("kind", [list, Lazy, Stream, datasets.Dataset.from_list])
@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (labelled(["spam"] * 8), "'label' holds the text 'spam'"),
        (labelled(["spam"] * 8, "labels"), "'labels' holds the text 'spam'"),
        (labelled([1.0] * 8), r"'label' holds the float 1\.0, but the model has 2 classes"),
        (labelled([0] * 7 + [2]), "'label' holds the label 2, but the model has 2 classes"),
        (labelled([0] * 7 + [-1]), "'label' holds the label -1"),
        (labelled([0] * 7 + [None]), "'label' has an example without a value"),
    ],
)
def test_bad_labels_name_the_column_and_the_value(kind, rows, message):
    events = Events()
    model = CLASSIFY.model("bert", num_labels=2)
    trainer = build(model, plain(max_steps=2), kind(rows), callbacks=[events], **STOCK_COLLATOR)
    with pytest.raises(AnychipError, match=message):
        trainer.train()
    assert kind in (Lazy, Stream) or [name for name, *_ in events.seen] == ["on_init_end"]
    with pytest.raises(AnychipError, match=message):
        trainer.evaluate(kind(rows))


def test_a_collator_may_make_its_own_labels_which_are_checked():
    def numbering(rows):
        return transformers.default_data_collator([{**row, "label": len(row["label"])} for row in rows])

    assert build(CLASSIFY.model("bert"), plain(), labelled(["a", "bb"]), data_collator=numbering).train().global_step
    with pytest.raises(AnychipError, match="'labels' holds the label 3"):
        build(CLASSIFY.model("bert"), plain(), labelled(["a", "ccc"]), data_collator=numbering).train()


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("keywords", [{}, STOCK_COLLATOR], ids=["own collator", "stock collator"])
def test_a_set_without_any_label_is_an_error(keywords, accumulation):
    rows = without_labels(labelled([[3, 4, 5]] * 16, "labels"))
    trainer = build(CAUSAL.model("gpt2"), plain(gradient_accumulation_steps=accumulation), rows, **keywords)
    with pytest.raises(AnychipError, match="Every label in the training set is -100"):
        trainer.train()


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_single_step_without_labels_is_only_skipped(accumulation):
    rows = CAUSAL.rows(8)
    args = plain(max_steps=3, per_device_train_batch_size=4 // accumulation, gradient_accumulation_steps=accumulation)
    trainer = build(CAUSAL.model("gpt2"), args, Stream(without_labels(rows[:4]) + rows))
    with pytest.warns(UserWarning, match="all its labels are -100"):
        output = trainer.train()
    losses = oracle.train(expected := CAUSAL.model("gpt2"), rows, 4, shuffle=False)
    oracle.assert_same_weights(trainer.model, expected)
    assert logged(trainer) == pytest.approx(losses)
    assert (output.training_loss, output.metrics["skipped_steps"]) == (pytest.approx(sum(losses) / 2), 1)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.bool])
def test_unsigned_labels_are_never_taken_for_ignored_ones(dtype):
    assert not unlabelled({"labels": torch.full((2,), -100).to(dtype)}, ["labels"])


def test_a_step_that_is_not_finite_changes_nothing_and_many_stop_the_run():
    def regress(targets):
        model = CLASSIFY.model("bert", num_labels=1)
        args = plain(per_device_train_batch_size=1, max_steps=len(targets))
        trainer = build(model, args, Stream(labelled(targets, "labels")))
        trainer.train()
        return model

    with pytest.warns(UserWarning, match="not finite"):
        oracle.assert_same_weights(regress([0.5, math.nan, 0.2]), regress([0.5, 0.2]), 0)
    with pytest.raises(AnychipError, match="not finite in 10 steps in a row"):
        regress([0.5] + [math.nan] * 10)
    with pytest.raises(AnychipError, match="not finite in 2 steps in a row"):
        regress([math.nan] * 2)
