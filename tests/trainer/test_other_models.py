"""Adapters, and models of images, speech and spans."""

from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers

import anychip
from support import oracle
from support.tasks import CLASSIFY, Task, config
from support.trainers import ADAMW, build, logged, plain

pytestmark = pytest.mark.usefixtures("without_speedups")
# The stock Trainer of transformers 4.57 would count a label on the first token, which nothing predicts.
ANSWER = Task("CausalLM", lambda ids, rng: [-100, *ids[1:]])


def images():
    settings = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], layer_type="basic")
    rows = [{"pixel_values": torch.randn(3, 16, 16), "labels": index % 2} for index in range(16)]
    return transformers.ResNetForImageClassification(settings), rows


def speech():
    """It masks spans with numpy's generator and drops layers, and its loss is a sum."""
    convolutions = {"conv_dim": (8, 8), "conv_stride": (4, 4), "conv_kernel": (8, 4), "num_conv_pos_embeddings": 4}
    layers = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    settings = transformers.Wav2Vec2Config(vocab_size=9, mask_time_length=2, **convolutions, **layers)
    rows = [{"input_values": torch.randn(400), "labels": torch.randint(1, 9, (4,))} for _ in range(16)]
    for row in rows[::3]:
        row["labels"][2:] = -100
    return transformers.Wav2Vec2ForCTC(settings), rows


def spans():
    rows = [
        {"input_ids": torch.randint(3, 48, (10,)), "start_positions": index % 5, "end_positions": 4 + index % 6}
        for index in range(16)
    ]
    return transformers.AutoModelForQuestionAnswering.from_config(config("bert", 0.1)), rows


@pytest.mark.parametrize("task", [images, speech, spans])
def test_other_modalities_match_their_stock_runs(task):
    runs = []
    for cls in (transformers.Trainer, anychip.Trainer):
        transformers.set_seed(0)
        model, rows = task()
        args = plain(**ADAMW, num_train_epochs=2, eval_strategy="steps", eval_steps=5, per_device_eval_batch_size=4)
        collator = transformers.default_data_collator
        trainer = build(model, args, rows[:14], cls, data_collator=collator, eval_dataset=rows)
        trainer.train()
        runs.append((model.state_dict(), trainer.predict(rows)))
    (stock, theirs), (weights, ours) = runs
    torch.testing.assert_close(weights, stock, rtol=0, atol=0)  # With BatchNorm's running statistics.
    torch.testing.assert_close(ours[:2], theirs[:2], rtol=0, atol=0)
    batches = 4 if task is speech else 1  # A summed loss is the whole set's, where the stock one is a batch's.
    assert ours.metrics["test_loss"] == pytest.approx(theirs.metrics["test_loss"] * batches, rel=1e-5)


def with_lora(task, family, kind):
    model = task.model(family, 0.1)
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(task_type=kind, r=2, lora_dropout=0.1))


@pytest.mark.parametrize("task", [(ANSWER, "llama", "CAUSAL_LM"), (CLASSIFY, "bert", "SEQ_CLS")], ids=lambda t: t[1])
def test_lora_trains_saves_only_the_adapter_resumes_and_restores_the_best(task):
    def run(folder, cls=None, resume=None):
        # The highest loss counts as best, so that the best is not the last.
        best = {"load_best_model_at_end": True, "greater_is_better": True, "metric_for_best_model": "loss"}
        often = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 2, "save_steps": 2}
        args = plain(**ADAMW, **best, **often, output_dir=folder, num_train_epochs=3, label_names=["labels"])
        trainer = build(with_lora(*task), args, task[0].rows(8), cls, eval_dataset=task[0].rows(8))
        trainer.train(resume)
        return trainer

    def adapter(folder):
        return safetensors.torch.load_file(f"{folder}/adapter_model.safetensors")

    stock, ours = run("stock", transformers.Trainer), run("ours")
    oracle.assert_same_weights(ours.model, stock.model, 1e-6)
    assert ours.state.best_global_step == 2
    assert ours.evaluate()["eval_loss"] == pytest.approx(logged(ours, "eval_loss")[0])
    assert logged(ours, "eval_loss")[2] < logged(ours, "eval_loss")[0]
    ours.save_model("final")
    assert [path.name for path in Path("final").glob("*model*")] == ["adapter_model.safetensors"]
    assert all("lora_" in name or "classifier" in name for name in adapter("final"))
    assert not list(Path("ours").rglob("model.safetensors"))
    torch.testing.assert_close(adapter("final"), adapter("ours/checkpoint-2"), rtol=0, atol=0)

    resumed = run("resumed", resume="ours/checkpoint-4")
    torch.testing.assert_close(adapter("resumed/checkpoint-6"), adapter("ours/checkpoint-6"), rtol=0, atol=0)
    oracle.assert_same_weights(resumed.model, ours.model, 0)
