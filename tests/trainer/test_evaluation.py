import weakref

import numpy as np
import pytest
import torch
import transformers

import anychip
from anychip.trainer.joining import KeptOutputs, OutputJoiner
from support import oracle
from support.tasks import CLASSIFY, COMPLETE, TAG, Stream, collate
from support.trainers import build, extended, plain

ROWS = CLASSIFY.rows(13)


def logits_of(model, rows):
    return model.eval()(**collate(rows)).logits.detach().numpy()


@pytest.mark.parametrize("settings", [{}, {"dataloader_drop_last": True}, {"group_by_length": True}], ids=str)
@pytest.mark.parametrize("kind", [list, Stream])
def test_predict_gives_every_row_in_order(settings, kind):
    trainer = build(CLASSIFY.model("bert"), extended(**settings))
    output = trainer.predict(kind(ROWS))
    np.testing.assert_allclose(output.predictions, logits_of(trainer.model, ROWS), atol=1e-5)
    assert output.label_ids.tolist() == [row["labels"] for row in ROWS]
    assert output.metrics["test_loss"] == pytest.approx(oracle.evaluate(trainer.model, ROWS), abs=1e-5)


@pytest.mark.parametrize("kind", [torch.tensor, np.array])
def test_outputs_are_padded_in_every_dimension_that_differs(kind):
    parts = [{"predictions": kind([[[1]]])}, {"predictions": kind([[[2, 3], [4, 5]]])}]
    joined = OutputJoiner(gathers_objects=False).join(parts, [1, 1])["predictions"]
    assert joined.tolist() == [[[1, -100], [-100, -100]], [[2, 3], [4, 5]]]


def test_reduced_logits_do_not_stay_as_a_tensor_for_each_step():
    """On the CPU each of them could pin a freed batch of logits in the heap."""
    storages, alive = [], []

    def reduce(logits, _):
        alive.append(sum(storage() is not None for storage in storages))
        classes = logits.argmax(-1)
        storages.append(weakref.ref(classes.untyped_storage()))
        return classes

    rows = CLASSIFY.rows(100)
    trainer = build(CLASSIFY.model("bert"), plain(per_device_eval_batch_size=2), preprocess_logits_for_metrics=reduce)
    assert trainer.predict(rows).predictions.tolist() == logits_of(trainer.model, rows).argmax(-1).tolist()
    assert len(alive) == 50
    assert max(alive) <= 2


def test_outputs_that_are_joined_as_they_come_equal_those_joined_at_the_end():
    random, kept = np.random.default_rng(0), KeptOutputs(OutputJoiner(gathers_objects=False), joins=True)
    sizes = random.integers(1, 5, size=200).tolist()
    parts = [{"predictions": (torch.rand(size, random.integers(1, 9)), torch.rand(()))} for size in sizes]
    for part, size in zip(parts, sizes, strict=True):
        kept.add(part, size)
    torch.testing.assert_close(kept.take(), OutputJoiner(gathers_objects=False).join(parts, sizes), rtol=0, atol=0)


def test_a_list_is_joined_only_when_every_step_has_had_its_say():
    kept = KeptOutputs(OutputJoiner(gathers_objects=False), joins=True)
    # Two images with two boxes each could also be two columns.
    for boxes in ([2, 2], [2, 2], [1, 3]):
        kept.add({"predictions": [torch.zeros(count, 4) for count in boxes]}, 2)
    assert [len(image) for image in kept.take()["predictions"]] == [2, 2, 2, 2, 1, 3]


def test_an_output_that_cannot_be_joined_is_named():
    trainer = build(CLASSIFY.model("bert"), plain(), preprocess_logits_for_metrics=lambda logits, _: (logits, "text"))
    with pytest.raises(anychip.AnychipError, match="predictions hold a str"):
        trainer.predict(ROWS)


def test_predict_without_labels():
    rows = [{name: row[name] for name in ("input_ids", "attention_mask")} for row in ROWS]
    output = build(CLASSIFY.model("bert"), plain()).predict(rows)
    assert (output.predictions.shape, output.label_ids) == ((13, 3), None)
    assert "test_loss" not in output.metrics


@pytest.mark.parametrize("batch_rows", [1, 2, 5, 20])
def test_a_language_models_loss_is_its_summed_loss_over_its_summed_tokens(batch_rows):
    rows = COMPLETE.rows(13)
    rows[0]["labels"] = [-100] * len(rows[0]["labels"])
    trainer = build(COMPLETE.model("gpt2"), plain(per_device_eval_batch_size=batch_rows))
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(oracle.evaluate(trainer.model, rows), abs=1e-5)


@pytest.mark.parametrize("concatenate", [True, False])
def test_compute_metrics_is_given_what_the_stock_trainer_gives(concatenate):
    given = []
    for cls in (transformers.Trainer, None):
        args = plain(per_device_eval_batch_size=3, include_for_metrics=["inputs"], eval_do_concat_batches=concatenate)
        metrics = build(
            TAG.model("bert"),
            args,
            cls=cls,
            compute_metrics=lambda prediction: given.append(tuple(prediction)) or {"score": np.float32(0.5)},
            preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1),
        ).evaluate(TAG.rows(14))
        assert type(metrics["eval_score"]) is float
    np.testing.assert_equal(*given)


def test_metrics_by_batch():
    calls = []

    def count(prediction, compute_result):
        calls.append((len(prediction.label_ids), compute_result))
        return {"rows": sum(rows for rows, _ in calls)} if compute_result else None

    trainer = build(CLASSIFY.model("bert"), plain(batch_eval_metrics=True), compute_metrics=count)
    assert trainer.evaluate(ROWS)["eval_rows"] == 13
    assert calls == [(8, False), (5, True)]


def test_several_sets():
    trainer = build(CLASSIFY.model("bert"), plain(), eval_dataset={"few": ROWS[:3], "all": ROWS})
    metrics = trainer.evaluate()
    expected = [oracle.evaluate(trainer.model, rows) for rows in (ROWS[:3], ROWS)]
    assert [metrics["eval_few_loss"], metrics["eval_all_loss"]] == pytest.approx(expected, abs=1e-5)


def test_a_nan_loss_is_not_hidden():
    model = CLASSIFY.model("bert")
    torch.nn.init.constant_(model.classifier.bias, torch.nan)
    assert np.isnan(build(model, plain()).evaluate(ROWS)["eval_loss"])


def test_the_loss_of_an_overridden_prediction_step_is_weighted_as_it_needs():
    class SumsInTraining(anychip.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(**inputs).loss * len(inputs["labels"])

        def prediction_step(self, model, inputs, prediction_loss_only, ignore_keys=None):
            return model(**inputs).loss.detach(), None, None

    trainer = build(CLASSIFY.model("bert"), plain(per_device_eval_batch_size=2), cls=SumsInTraining)
    assert trainer.evaluate(ROWS)["eval_loss"] == pytest.approx(oracle.evaluate(trainer.model, ROWS), abs=1e-5)
