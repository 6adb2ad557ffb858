"""What is trained: a model, its rows, and how they are batched."""

import csv
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers

from anychip.testing.checks.race_workloads import RaceSize, race_examples, race_model
from anychip.testing.checks.tiny_models import pad_to_longest

CLASSIFIER, LANGUAGE_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
LLAMA, T5 = "HuggingFaceTB/SmolLM2-135M", "google/flan-t5-small"
BLOCK = 128


@dataclass
class Workload:
    model: torch.nn.Module
    rows: list
    #: `None` leaves it to the Trainer.
    collate: Callable | None
    batch: int
    tokenizer: object = None
    #: The stock classes, the arguments' settings, and more keywords for the Trainer.
    trainer: type = transformers.Trainer
    arguments: type = transformers.TrainingArguments
    settings: dict = field(default_factory=dict)
    keywords: dict = field(default_factory=dict)
    predicts: bool = False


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
    workload.predicts = True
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


def _lora():
    import peft

    return peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")


def _with_lora(model):
    import peft

    return peft.get_peft_model(model, _lora())


def sft(options):
    """With TRL's defaults, which include activation checkpointing."""
    import datasets
    import trl

    datasets.disable_progress_bars()
    records = read(options.e2e / "devset.csv")
    rows = datasets.Dataset.from_list([{"prompt": r["mr"], "completion": f" {r['ref']}"} for r in records])
    model = transformers.AutoModelForCausalLM.from_pretrained(LLAMA, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(LLAMA)
    return Workload(model, rows, None, 4, tokenizer, trl.SFTTrainer, trl.SFTConfig, keywords={"peft_config": _lora()})


def seq2seq(options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(T5)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(T5)
    rows = [dict(tokenizer(r["mr"], text_target=r["ref"])) for r in read(options.e2e / "devset.csv")]
    collate = transformers.DataCollatorForSeq2Seq(tokenizer, model)
    classes = transformers.Seq2SeqTrainer, transformers.Seq2SeqTrainingArguments
    return Workload(model, rows, collate, 8, tokenizer, *classes)


def embedding(options):
    """Each query is paired with its label's name, and the batch's other names are the negatives."""
    import datasets
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    datasets.disable_progress_bars()
    records = read(options.banking77 / "train.csv")
    pairs = [{"anchor": r["text"], "positive": r["category"].replace("_", " ")} for r in records]
    model = st.SentenceTransformer(CLASSIFIER, device="cpu")
    classes = st.SentenceTransformerTrainer, st.SentenceTransformerTrainingArguments
    keywords = {"loss": MultipleNegativesRankingLoss(model)}
    return Workload(model, datasets.Dataset.from_list(pairs), None, 32, None, *classes, keywords=keywords)


def half(options):
    """Every real token is labelled, so only the padding can be saved."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(LLAMA)
    tokenizer.pad_token = tokenizer.eos_token
    texts = [record["text"] for record in read(options.banking77 / "train.csv")]
    rows = [{"input_ids": ids, "labels": ids} for ids in tokenizer(texts)["input_ids"]]
    model = _with_lora(transformers.AutoModelForCausalLM.from_pretrained(LLAMA, dtype=torch.bfloat16))
    return Workload(model, rows, transformers.DataCollatorForSeq2Seq(tokenizer), 16, tokenizer)


def long(options):
    """Random weights and tokens, with no padding and every token labelled, so only the logits can be saved."""
    size = RaceSize(width=512, layers=8, vocabulary=128_256, examples=1, longest=2048)
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(1, size.vocabulary, (100, size.longest))]
    return Workload(_with_lora(race_model("llama", size)), rows, transformers.default_data_collator, size.examples)


def padded(options, family, accumulation=1):
    """The conformance kit's model and examples of uneven lengths, at a small size."""
    size = RaceSize(width=64, layers=2, vocabulary=512, examples=4, longest=32)
    rows, settings = race_examples(family, size, 100), {"gradient_accumulation_steps": accumulation}
    return Workload(race_model(family, size), rows, pad_to_longest, size.examples, settings=settings)
