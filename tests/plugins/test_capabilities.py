"""What the core does for a backend that declares a capability, on a stand-in that computes on the CPU."""

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from anychip import portable
from anychip.batching.padding import Padding
from anychip.contracts import Backend, Capabilities
from support import oracle, tasks
from support.plugins import register_backend
from support.tasks import CLASSIFY
from support.trainers import build, logged, plain


@pytest.fixture
def static_shapes():
    capabilities = Capabilities(static_shapes=True, needs_verification=False)
    register_backend("static", create=lambda c: Backend(c, torch.device("cpu"), capabilities))


@pytest.mark.parametrize(("device_map", "steps"), [({"": "cpu"}, 2), ({"bert": 0, "classifier": 1}, 4)])
def test_a_step_keeps_the_rows_that_the_stock_trainer_would_spread_over_devices(device_map, steps):
    capabilities = Capabilities(stock_devices=2, needs_verification=False)
    register_backend("two", create=lambda c: Backend(c, torch.device("cpu"), capabilities))
    model = CLASSIFY.model("bert")
    model.hf_device_map = device_map
    assert build(model, plain(), CLASSIFY.rows(16)).train().global_step == steps


def test_buckets_double_then_grow_evenly_and_stop_at_the_models_limit():
    padding = Padding(multiple=0, longest=1100)
    assert [padding.bucket(n) for n in (1, 32, 33, 129, 512, 513, 1025, 1200)] == [
        32,
        32,
        64,
        256,
        512,
        1024,
        1100,
        1200,
    ]


@pytest.mark.parametrize(
    ("task", "family", "rows_seen"),
    [
        ("CLASSIFY", "bert", {4}),
        ("CLASSIFY", "llama", {4}),
        ("REGRESS", "bert", {4, 3}),
        ("TAG", "bert", {4}),
        ("COMPLETE", "gpt2", {4}),
        ("TRANSLATE", "t5", {4}),
    ],
)
def test_padding_changes_neither_the_loss_nor_the_predictions(static_shapes, task, family, rows_seen):
    task, shapes = getattr(tasks, task), set()
    rows, model, expected = task.rows(15, longest=40), task.model(family), task.model(family)

    def note(module, args, inputs):
        if module is model:  # The trials run on a twin.
            shapes.add(tuple(inputs["input_ids"].shape))

    model.register_forward_pre_hook(note, with_kwargs=True)
    trainer = build(model, plain(gradient_accumulation_steps=2, per_device_eval_batch_size=4), rows)
    trainer.train()
    assert logged(trainer) == pytest.approx(oracle.train(expected, rows, 8), abs=1e-5)
    oracle.assert_same_weights(model, expected)
    ours = trainer.predict(rows)
    unpadded = build(expected, plain(per_device_eval_batch_size=4, use_cpu=True)).predict(rows)
    assert {count for count, _ in shapes} == rows_seen
    assert {length for _, length in shapes} <= {32, 64}
    assert ours.metrics["test_loss"] == pytest.approx(unpadded.metrics["test_loss"], abs=1e-5)
    np.testing.assert_equal(ours.label_ids, unpadded.label_ids)
    first = [output.predictions[0] if family == "t5" else output.predictions for output in (ours, unpadded)]
    np.testing.assert_allclose(*first, atol=1e-4)


def test_padding_that_would_change_the_loss_is_not_used(static_shapes):
    """Extractive question answering takes a softmax over padded positions too."""
    rows = [{**row, "start_positions": 1, "end_positions": 2} for row in CLASSIFY.rows(7)]
    for row in rows:
        del row["labels"]
    answering = tasks.Task("QuestionAnswering", None)
    trainer, expected = build(answering.model("bert"), plain(), rows), answering.model("bert")
    trainer.train()
    oracle.train(expected, rows, 4)
    oracle.assert_same_weights(trainer.model, expected)
    assert (trainer.plan["padding"].value, "would change the loss" in trainer.plan["padding"].reason) == ("none", True)


def test_rows_without_labels_are_padded_and_as_many_classes_as_tokens_are_kept(static_shapes):
    rows = [{name: row[name] for name in ("input_ids", "attention_mask")} for row in CLASSIFY.rows(11)]
    trainer = build(CLASSIFY.model("bert", num_labels=32), plain())
    expected = trainer.model.eval()(**tasks.collate(rows)).logits.detach()
    np.testing.assert_allclose(trainer.predict(rows).predictions, expected, atol=1e-5)
    assert trainer.plan["evaluation padding"].value == "lengths and rows"


@pytest.mark.parametrize("how", ["causal", "boolean", "additive", "grouped"])
def test_plain_attention_is_torchs_attention(how):
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 2, 4, 5, 8).unbind()
    mask = (torch.rand(2, 1, 5, 5) > 0.5).index_fill(2, torch.tensor(0), False)
    keywords = {
        "causal": {"is_causal": True, "scale": 0.3},
        "boolean": {"attn_mask": mask},
        "additive": {"attn_mask": torch.randn(5, 5)},
        "grouped": {"enable_gqa": True},
    }[how]
    inputs = (query, key[:, :2], value[:, :2]) if how == "grouped" else (query, key, value)
    with portable.plain_attention():
        assert torch.nn.functional.scaled_dot_product_attention is not scaled_dot_product_attention
        ours = torch.nn.functional.scaled_dot_product_attention(*inputs, **keywords)
    torch.testing.assert_close(ours, scaled_dot_product_attention(*inputs, **keywords))
    assert torch.nn.functional.scaled_dot_product_attention is scaled_dot_product_attention
