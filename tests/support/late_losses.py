"""Models and examples whose first step does not show how their loss must be computed in micro-batches."""

import torch
import transformers
from torch import nn
from torch.nn.functional import cross_entropy

from support import tasks


def texts(lengths):
    generator = torch.Generator().manual_seed(0)
    all_ids = [torch.randint(3, tasks.VOCABULARY, (length,), generator=generator).tolist() for length in lengths]
    return [{"input_ids": ids, "attention_mask": [1] * len(ids), "labels": ids} for ids in all_ids]


def answering():
    """A model whose softmax runs over the padding too, and two steps of eight whose first micro-batches are even."""
    examples = texts([20, 9] * 4 + [20, 9, 7, 5, 16, 12, 6, 11])
    for example in examples:
        del example["labels"]
        example.update(start_positions=1, end_positions=3)
    return tasks.Task("QuestionAnswering", None).model("bert"), examples


def stretching(kind, limit=24):
    """A Llama whose rotary embeddings go by the batch's width beyond `limit`, which only later steps pass."""
    factors = {"short_factor": [1.0] * 2, "long_factor": [4.0] * 2, "original_max_position_embeddings": limit}
    rope = {"rope_type": kind, "factor": 4.0, **(factors if kind == "longrope" else {})}
    if transformers.__version__ >= "5":
        rope["rope_theta"] = 100.0
    positions = limit * (4 if kind == "longrope" else 1)
    model = tasks.CAUSAL.model("llama", rope_scaling=rope, max_position_embeddings=positions)
    return model, texts([length for longest in (23, 26, 25) for length in (longest, 9, 7, 12, 8, 6, 20, 11)])


class Tabular(nn.Module):
    """Two heads on three features. `loss` is a function of their outputs and the batch's other columns."""

    def __init__(self, loss):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.first, self.second, self.loss = nn.Linear(3, 4), nn.Linear(3, 4), loss

    def forward(self, features, labels=None, **columns):
        return {"loss": self.loss(self.first(features), self.second(features), labels, **columns)}


def table(count, **columns):
    """Examples with features, and each column as a function of the example's number."""
    features = torch.randn(count, 3, generator=torch.Generator().manual_seed(0)).tolist()
    return [{"features": features[n], **{name: make(n) for name, make in columns.items()}} for n in range(count)]


def masked_mean():
    """A mean over marked places, of which each example of the first step of eight has two."""

    def loss(first, second, labels, marked):
        return ((first + second - labels[:, None]).square() * marked).sum() / marked.sum()

    examples = table(24, labels=lambda n: n / 10, marked=lambda n: [k < (2 if n < 8 else 1 + n % 3) for k in range(4)])
    return Tabular(loss), examples


def two_label_columns(is_gap):
    def loss(first, second, labels, topic):
        return cross_entropy(first, labels) + (cross_entropy(second, topic) if topic.ne(-100).any() else 0)

    return Tabular(loss), table(24, labels=lambda n: n % 4, topic=lambda n: -100 if is_gap(n) else n % 3)
