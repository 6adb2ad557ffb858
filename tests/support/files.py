"""A tiny model and data files on disk, for the command line."""

import csv
from pathlib import Path

import tokenizers
import transformers

from support.tasks import config

WORDS = {"NA": "apple pear plum", "007": "car bus tram", "naïve, café": "rain snow hail"}


def write_model(folder, **changes):
    words = ["[PAD]", "[UNK]", "[CLS]", *" ".join(WORDS.values()).split()]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("[CLS] $A", special_tokens=[("[CLS]", 2)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]").save_pretrained(folder)
    transformers.set_seed(0)
    transformers.AutoModel.from_config(config("bert", **changes)).save_pretrained(folder)


def write_rows(path):
    rows = [(f"{a} {b}", label) for label, words in WORDS.items() for a in words.split() for b in words.split()]
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("message", "topic"), *rows])


def train_command(*more, output="out"):
    """Writes the files in the working folder, and returns the words of a command that trains on them."""
    write_model("tiny")
    write_rows("rows.csv")
    files = ["--model", "tiny", "--train-file", "rows.csv", "--eval-file", "rows.csv", "--output-dir", output]
    return ["train", "--task", "text-classification", *files, "--text-column=message", "--label_column=topic", *more]
