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


def padded(examples, filler, step=1, width=None):
    """A row for each example that counts up from 2 for its "length", and then holds `filler`."""
    lengths = torch.tensor([example["length"] for example in examples])
    places = torch.arange(width or lengths.max())
    return torch.where(places < lengths[:, None], (2 + places) * step, filler)


def tokenised(examples):
    return {"input_ids": padded(examples, 0), "attention_mask": padded(examples, 0).ne(0).long()}


#: What the loss is a mean over, its column for some examples, and from that column how much each example counts.
MASKED_BY_HAND = {
    "pad id": (
        "over the values of input_ids, ignoring 47",
        lambda rows: {"input_ids": padded(rows, 47)},
        lambda input_ids: input_ids.ne(47).sum(1),
    ),
    "pad id, shifted": (
        "over the values of input_ids after the first, ignoring 0",
        lambda rows: {"input_ids": padded(rows, 0)},
        lambda input_ids: input_ids[:, 1:].ne(0).sum(1),
    ),
    "on the left": (
        "over the values of targets, ignoring 1",
        lambda rows: {"targets": padded(rows, 1, width=9).flip(1)},
        lambda targets: targets.ne(1).sum(1),
    ),
    "lengths": (
        "weighted by lengths",
        lambda rows: {"lengths": torch.tensor([row["length"] for row in rows])},
        lambda lengths: lengths,
    ),
    "missing as -1": (
        "over the values of targets that are not negative",
        lambda rows: {"targets": padded(rows, -1.0, 0.5)},
        lambda targets: targets.ge(0).sum(1),
    ),
    "any name": (
        "weighted by relevance",
        lambda rows: {"relevance": padded(rows, 0.25, 0.5, width=9)},
        lambda relevance: relevance.sum(1),
    ),
    "lists": (
        "over the entries of spans",
        lambda rows: {"spans": [[(0, 1)] * row["length"] for row in rows]},
        lambda spans: torch.tensor([len(each) for each in spans]),
    ),
    "nested": (
        "over the positive values of text.attention_mask",
        lambda rows: {"text": tokenised(rows)},
        lambda text: text["attention_mask"].sum(1),
    ),
}


def masked_by_hand(name, even):
    """A model, examples of which the first `even` are equally long, and their collator."""
    _, columns, count = MASKED_BY_HAND[name]

    def loss(first, second, labels, **given):
        return ((first + second - labels[:, None]).square().mean(1) * count(**given)).sum() / count(**given).sum()

    def collator(rows):
        return {name: torch.tensor([row[name] for row in rows]) for name in ("features", "labels")} | columns(rows)

    examples = table(24, labels=lambda n: 1 + n / 10, length=lambda n: 9 if n < even else 2 + n * 3 % 8)
    return Tabular(loss), examples, collator
