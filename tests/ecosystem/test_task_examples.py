"""The scripts in `examples/tasks`, on tiny stand-in models: as they are, then through `anychip run`, in one process."""

import json
import re
from pathlib import Path

import pytest
import safetensors.torch
import tokenizers
import torch
import transformers

from support import ROOT
from support.plugins import python
from support.tasks import config

SCRIPTS = {script.stem: script for script in sorted((ROOT / "examples/tasks").glob("*.py"))}
# The plain runs come first, since `anychip run` changes transformers' classes for good.
RUN_ALL = """
import json, os, runpy, sys, traceback
from pathlib import Path
from accelerate.state import AcceleratorState
from anychip.cli import main

def stock(script, model):
    sys.argv[:] = [script, model]
    return runpy.run_path(script, run_name="__main__")["trainer"]

def anychip(script, model):
    assert main(["run", script, model]) == 0
    return sys.modules["__main__"].trainer

folder, *scripts = map(Path, sys.argv[1:])
for run in (stock, anychip):
    for script in scripts:
        (place := folder / run.__name__ / script.stem).mkdir(parents=True)
        os.chdir(place)
        AcceleratorState._reset_state(reset_partial_state=True)
        try:
            trainer = run(str(script), str(folder / "models" / script.stem))
            plan = trainer.plan.to_dict() if hasattr(trainer, "plan") else None
            result = {"plan": plan, "logs": trainer.state.log_history, "saved": str(place / trainer.args.output_dir)}
        except Exception:
            result = traceback.format_exc()
        Path("result.json").write_text(json.dumps(result))
"""


def tokenizer_of(name):
    """Knows the words in the script's source."""
    words = dict.fromkeys(["[PAD]", "[UNK]", "[END]", *re.findall("[A-Za-z]+", SCRIPTS[name].read_text())])
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "[UNK]"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter,
        pad_token="[PAD]",
        eos_token="[END]",
        model_input_names=["input_ids", "attention_mask"],
        chat_template="{% for message in messages %}{{ message.content }} {% endfor %}",
    )


def text_model(name, head, family):
    tokenizer = tokenizer_of(name)
    return head.from_config(config(family, vocab_size=len(tokenizer))), tokenizer


def image_model():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 56, "patch_size": 14}
    return transformers.Dinov2Model(transformers.Dinov2Config(**sizes)), transformers.BitImageProcessor()


def speech_model():
    special = ["<|endoftext|>", "<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    tokens = {token: n for n, token in enumerate([*special, *"Ġdeghilmow"])}
    tokenizer = transformers.WhisperTokenizer(tokens, [], pad_token=special[0], extra_special_tokens=special[1:])
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 24}
    settings = transformers.WhisperConfig(
        vocab_size=len(tokenizer),
        d_model=16,
        max_source_positions=100,
        decoder_start_token_id=1,
        begin_suppress_tokens=None,
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
        **{f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()},
    )
    processor = transformers.WhisperProcessor(transformers.WhisperFeatureExtractor(chunk_length=2), tokenizer)
    return transformers.WhisperForConditionalGeneration(settings), processor


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    transformers.set_seed(0)
    models = {
        "token_classification": text_model("token_classification", transformers.AutoModel, "bert"),
        "summarisation": text_model("summarisation", transformers.AutoModelForSeq2SeqLM, "t5"),
        "grpo": text_model("grpo", transformers.AutoModelForCausalLM, "llama"),
        "image_classification": image_model(),
        "speech_recognition": speech_model(),
    }
    for name, parts in models.items():
        for part in parts:
            part.save_pretrained(folder / "models" / name)
    python("-c", RUN_ALL, folder, *SCRIPTS.values())
    return folder


def result_of(place):
    if isinstance(result := json.loads((place / "result.json").read_text()), str):
        pytest.fail(result, pytrace=False)
    return result


def logged(result, name):
    return [entry[name] for entry in result["logs"] if name in entry]


def weights(folder):
    """By their names in the backbone, which is all that some of the stand-ins hold."""
    stored = safetensors.torch.load_file(Path(folder, "model.safetensors"))
    return {re.sub(r"^(bert|dinov2)\.", "", name): weight for name, weight in stored.items()}


METRICS = {
    "token_classification": ("eval_loss", "eval_accuracy"),
    "summarisation": ("eval_loss", "eval_exact_match"),
    "image_classification": ("eval_loss", "eval_accuracy"),
    "speech_recognition": ("eval_loss",),
    "grpo": ("reward", "grad_norm"),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_stock_script_runs_on_anychip_and_learns_what_it_learns_without(folder, name):
    assert "anychip" not in SCRIPTS[name].read_text().split('"""', 2)[2]
    stock, ours = (result_of(folder / run / name) for run in ("stock", "anychip"))
    assert (stock["plan"], ours["plan"]["backend"]["value"]) == (None, "cpu")
    for metric in ("train_loss", *METRICS[name]):
        assert logged(ours, metric), metric
        assert logged(ours, metric) == pytest.approx(logged(stock, metric), rel=1e-4, abs=1e-6), metric
    if losses := logged(ours, "eval_loss"):
        assert losses[-1] < losses[0]

    first, theirs, trained = map(weights, (folder / "models" / name, stock["saved"], ours["saved"]))
    assert trained.keys() == theirs.keys()
    # Adam magnifies the rounding in gradients that are zero in theory, so the weights are compared as a whole.
    moved, apart = (
        torch.cat([(trained[key] - other[key]).flatten() for key in trained.keys() & other.keys()]).norm()
        for other in (first, theirs)
    )
    assert apart < 0.05 * moved
