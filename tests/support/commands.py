"""A tiny language model with its data, and ways to look at what a command has left."""

import json
from pathlib import Path

import safetensors.torch
import tokenizers
import torch
import transformers

from support.tasks import config

PAIRS = {"apple": "is red", "pear": "is green", "plum": "is blue", "car": "has four wheels", "bus": "has six wheels"}
WORDS = ["[UNK]", "[BOS]", "[EOS]", "user", "assistant", ":", *PAIRS, *dict.fromkeys(" ".join(PAIRS.values()).split())]


def write_language_model(folder="lm", family="gpt2", dropout=0.0):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}, "[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.post_processor = tokenizers.processors.TemplateProcessing("[BOS] $A", special_tokens=[("[BOS]", 1)])
    names = ["input_ids", "attention_mask"]
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="[BOS]", eos_token="[EOS]", model_input_names=names
    )
    tokenizer.save_pretrained(folder)
    transformers.set_seed(0)
    settings = config(family, dropout, vocab_size=len(WORDS), pad_token_id=None)
    transformers.AutoModelForCausalLM.from_config(settings).save_pretrained(folder)
    return tokenizer


def write_lines(path, rows):
    Path(path).write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def completion_command(*more, output="out", **model):
    write_language_model(**model)
    write_lines("pairs.jsonl", [{"q": prompt, "a": answer} for prompt, answer in PAIRS.items()])
    files = ["--model=lm", "--train-file=pairs.jsonl", "--eval-file=pairs.jsonl", f"--output-dir={output}"]
    return ["train", "--task=causal-lm", *files, "--prompt-column=q", "--completion-column=a", *more]


def read_json(*path):
    return json.loads(Path(*path).read_text())


def results(folder="out"):
    return read_json(folder, "all_results.json")


def logged(name, folder="out"):
    return [entry[name] for entry in read_json(folder, "trainer_state.json")["log_history"] if name in entry]


def weights(folder="out"):
    return {
        name: value.clone() for name, value in safetensors.torch.load_file(Path(folder, "model.safetensors")).items()
    }


def changed(first, second):
    """The names of the weights whose bits differ between two folders."""
    one, other = weights(first), weights(second)
    assert one.keys() == other.keys()
    return [name for name in one if not torch.equal(one[name], other[name])]
