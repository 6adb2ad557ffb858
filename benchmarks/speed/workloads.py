"""What is trained: a model, its rows, and how they are batched."""

import csv
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

CLASSIFIER, LANGUAGE_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
BLOCK = 128


@dataclass
class Workload:
    model: torch.nn.Module
    rows: list
    collate: Callable
    batch: int
    tokenizer: object = None


def read(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def classifier(options):
    records = read(options.banking77 / "train.csv")
    labels = sorted({record["category"] for record in records})
    tokenizer = transformers.AutoTokenizer.from_pretrained(CLASSIFIER)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(CLASSIFIER, num_labels=len(labels))
    rows = [{**tokenizer(record["text"]), "labels": labels.index(record["category"])} for record in records]
    return Workload(model, rows, transformers.DataCollatorWithPadding(tokenizer), 32, tokenizer)


def evaluation(options):
    """The test queries in their file's order, in which neighbours have the same intent."""
    workload = classifier(options)
    records = read(options.banking77 / "test.csv")
    labels = sorted({record["category"] for record in records})
    workload.rows = [{**workload.tokenizer(r["text"]), "labels": labels.index(r["category"])} for r in records]
    return workload


def _language_model(options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(LANGUAGE_MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    records = read(options.e2e / "devset.csv")
    pairs = [(tokenizer.encode(r["mr"]), [*tokenizer.encode(f" {r['ref']}"), tokenizer.eos_token_id]) for r in records]
    return transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL), tokenizer, pairs


def completion(options):
    model, tokenizer, pairs = _language_model(options)
    rows = [{"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer} for prompt, answer in pairs]
    return Workload(model, rows, transformers.DataCollatorForSeq2Seq(tokenizer), 8, tokenizer)


def blocks(options):
    """No padding, and every token labelled."""
    model, tokenizer, pairs = _language_model(options)
    ids = [token for prompt, answer in pairs for token in prompt + answer]
    cuts = [ids[start : start + BLOCK] for start in range(0, len(ids) - BLOCK, BLOCK)]
    rows = [{"input_ids": block, "labels": block} for block in cuts]
    return Workload(model, rows, transformers.default_data_collator, 4, tokenizer)


def tiny(options):
    """So small that the loop's own cost shows."""
    config = transformers.BertConfig(
        vocab_size=100, hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=64
    )
    rng = random.Random(0)
    rows = [{"input_ids": rng.choices(range(1, 100), k=16), "labels": rng.randrange(2)} for _ in range(20_000)]
    return Workload(transformers.BertForSequenceClassification(config), rows, transformers.default_data_collator, 8)
