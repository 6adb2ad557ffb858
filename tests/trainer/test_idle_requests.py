"""Requests that would have no effect are not passed over in silence."""

import datasets
import pytest
import torch

from anychip import AnychipWarning, DataError
from support.faults import At
from support.optimizers import Thawing, with_frozen_layers
from support.tasks import CLASSIFY
from support.trainers import build, plain

pytestmark = pytest.mark.filterwarnings("error::anychip.AnychipWarning")

ROWS = CLASSIFY.rows(12)
UNLABELLED = [{"input_ids": row["input_ids"]} for row in ROWS]


class Wrapper(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = CLASSIFY.model("bert")

    def forward(self, **inputs):
        return self.inner(**inputs).logits


def score(prediction):
    return {"score": 1.0}


@pytest.mark.parametrize(
    ("wrapped", "settings", "rows", "compute", "message"),
    [
        (True, {"remove_unused_columns": False}, ROWS, score, "compute_metrics is not called.*Set label_names"),
        (True, {"remove_unused_columns": False}, ROWS, None, "has no loss.*Set label_names"),
        (False, {}, UNLABELLED, score, r"compute_metrics is not called.*lack one of \['labels'\]"),
        (False, {"prediction_loss_only": True}, ROWS, score, "compute_metrics is not called.*prediction_loss_only"),
    ],
)
def test_an_evaluation_that_cannot_give_its_metrics(wrapped, settings, rows, compute, message):
    trainer = build(Wrapper() if wrapped else CLASSIFY.model("bert"), plain(**settings), compute_metrics=compute)
    with pytest.warns(AnychipWarning, match=message):
        assert "eval_score" not in trainer.evaluate(rows)


def test_a_test_set_needs_no_labels():
    assert len(build(CLASSIFY.model("bert"), plain(), compute_metrics=score).predict(UNLABELLED).predictions) == 12


def test_weights_thawed_outside_the_optimizer_warn_once():
    model = with_frozen_layers(CLASSIFY.model("bert"))
    trainer = build(model, plain(), ROWS, callbacks=[At("on_step_begin", 1, model.requires_grad_)])
    with pytest.warns(AnychipWarning, match=r"32 parameters, such as 'bert.encoder.*not in the optimizer") as caught:
        trainer.train()
    assert sum("optimizer" in str(each.message) for each in caught) == 1


def test_weights_thawed_between_two_runs_warn_and_the_remedy_works():
    trainer = build(with_frozen_layers(CLASSIFY.model("bert")), plain(), ROWS)
    trainer.train()
    weight = trainer.model.bert.encoder.requires_grad_().layer[0].output.dense.weight
    before = weight.detach().clone()
    with pytest.warns(AnychipWarning, match="trainer.optimizer = None"):
        trainer.train()
    assert weight.equal(before)
    trainer.optimizer = None
    trainer.train()
    assert not weight.equal(before)


def test_weights_that_join_the_optimizer_do_not_warn():
    trainer = build(with_frozen_layers(CLASSIFY.model("bert")), plain(), ROWS, callbacks=[Thawing()])
    trainer.train()
    assert len(trainer.optimizer.param_groups) == 3


@pytest.mark.parametrize(
    ("idle", "remedy", "message"),
    [
        ({"warmup_steps": 2}, {"lr_scheduler_type": "constant_with_warmup"}, "Use 'constant_with_warmup'"),
        ({"eval_steps": 2}, {"eval_strategy": "steps"}, "Set eval_strategy='steps'"),
    ],
)
def test_an_argument_that_needs_another(idle, remedy, message):
    with pytest.warns(AnychipWarning, match=message):
        build(CLASSIFY.model("bert"), plain(**idle, max_steps=1), ROWS).train()
    build(CLASSIFY.model("bert"), plain(**idle, **remedy, max_steps=1), ROWS, eval_dataset=ROWS).train()


def transformed(transform):
    return datasets.Dataset.from_list([{**row, "extra": [7]} for row in ROWS]).with_transform(transform)


def test_a_transform_that_needs_a_removed_column_is_refused_before_training():
    rows = transformed(lambda batch: {"input_ids": batch["extra"], "labels": batch["labels"]})
    with pytest.raises(DataError, match=r"\['extra'\] are removed.*remove_unused_columns=False"):
        build(CLASSIFY.model("bert"), plain(), rows).train()
    assert build(CLASSIFY.model("bert"), plain(remove_unused_columns=False), rows).train().global_step == 3


def test_a_transform_that_would_use_a_removed_column_warns():
    rows = transformed(lambda batch: {**batch, "input_ids": batch.get("extra", batch["input_ids"])})
    with pytest.warns(AnychipWarning, match="another 'input_ids'.*remove_unused_columns=False"):
        build(CLASSIFY.model("bert"), plain()).evaluate(rows)


@pytest.mark.parametrize("generator", [None, torch.Generator()], ids=["global", "private"])
def test_a_random_transform_of_the_kept_columns_does_not_warn(generator):
    def transform(batch):
        ids = torch.randint(3, 48, [len(batch["labels"]), 8], generator=generator)
        return {"input_ids": ids.tolist(), "labels": batch["labels"]}

    assert "eval_loss" in build(CLASSIFY.model("bert"), plain()).evaluate(transformed(transform))
