"""An ordinary classification script, run on a backend and on the CPU. It prints what it measured, as JSON.

python -m plugins.journey BACKEND
"""

import json
import os
import random
import sys
from unittest import mock

import numpy as np
import torch
import transformers

import anychip
from support.files import WORDS, write_model


def examples(tokenizer, count):
    """Most texts are short and a few reach 128 tokens, so that nearly every batch has another length."""
    rng, topics = random.Random(count), [words.split() for words in WORDS.values()]
    labels = [rng.randrange(3) for _ in range(count)]
    texts = [" ".join(rng.choices(topics[label], k=min(127, 1 + int(rng.expovariate(1 / 22))))) for label in labels]
    return [{**tokenizer(text), "label": label} for text, label in zip(texts, labels, strict=True)]


class Watch(transformers.TrainerCallback):
    """Notes a counter as each step begins."""

    def __init__(self, counter):
        self.counter, self.values = counter, []

    def on_step_begin(self, *_, **__):
        self.values.append(self.counter())


@mock.patch.dict(os.environ)
def run(backend, folder, resume=None, callbacks=(), **changes):
    os.environ["ANYCHIP_BACKEND"] = backend
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained("tiny")
    trainer = anychip.Trainer(
        transformers.AutoModelForSequenceClassification.from_pretrained("tiny", num_labels=3),
        # The defaults, but for a run that is long and fast enough to move the weights, and saves on its way.
        transformers.TrainingArguments(
            folder, **{"num_train_epochs": 1, "learning_rate": 1e-3, "save_steps": 46, "report_to": "none", **changes}
        ),
        transformers.DataCollatorWithPadding(tokenizer),
        examples(tokenizer, 397),
        examples(tokenizer, 21),
        compute_metrics=lambda output: {"accuracy": np.mean(output.predictions.argmax(-1) == output.label_ids)},
        callbacks=list(callbacks),
    )
    assert (trainer.runtime.backend.name, trainer.model.device.type) == (backend, trainer.runtime.device.type)
    metrics = {**trainer.train(resume).metrics, **trainer.evaluate()}
    trainer.save_model()
    trainer.save_metrics("eval", metrics)
    return trainer, metrics


def distance(first, second):
    """The largest difference in what two saved models make of the same texts."""
    batch = transformers.AutoTokenizer.from_pretrained("tiny")(list(WORDS.values()), return_tensors="pt")
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    with torch.no_grad():
        return (load(first)(**batch).logits - load(second)(**batch).logits).abs().max().item()


def compare(backend, counter=lambda: 0):
    write_model("tiny", num_hidden_layers=1, max_position_embeddings=128)
    watch = Watch(counter)
    trainer, metrics = run(backend, "there", callbacks=[watch])
    _, on_cpu = run("cpu", "here")
    run(backend, "resumed", "there/checkpoint-46")
    run("cpu", "resumed-here", "there/checkpoint-46")
    return {
        "device": trainer.model.device.type,
        "metrics": metrics,
        "on the CPU": on_cpu,
        "from the CPU": distance("there", "here"),
        "resumed": distance("resumed", "there"),
        "resumed on the CPU": distance("resumed-here", "here"),
        "moved since the checkpoint": distance("there/checkpoint-46", "there"),
        "counted in each step": np.diff(watch.values).tolist(),
        "plan": trainer.plan.to_dict(),
    }


def assert_like_the_cpu(report):
    assert report["moved since the checkpoint"] > 1e-3
    assert max(report["from the CPU"], report["resumed"], report["resumed on the CPU"]) < 1e-4
    for name in ("train_loss", "eval_loss", "eval_accuracy"):
        assert abs(report["metrics"][name] - report["on the CPU"][name]) < 1e-4, name


if __name__ == "__main__":
    print(json.dumps(compare(sys.argv[1])))
