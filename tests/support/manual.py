"""Follows a page of the manual, as its reader would."""

import re
import shlex
import shutil
import signal
from pathlib import Path

import pytest
import tokenizers
import transformers

from anychip.cli import main
from support import ROOT
from support.tasks import config

#: Their blocks build on one another, so each page has a test that follows it from the top.
WALK_THROUGHS = [ROOT / "docs" / f"{name}.md" for name in ("fine-tuning", "moving-a-run", "writing-a-plugin")]


def blocks_of(page, *languages):
    """Return the language and the text of each fenced block in one of these languages, in order."""
    found = re.findall(r"```(\w*)\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    return [(language, text) for language, text in found if language in languages]


def commands_in(text):
    return text.replace("\\\n", "").splitlines()


def anychip_words(command):
    program, *words = shlex.split(command, comments=True)
    assert program == "anychip"
    return words


def write_named_file(text):
    """Write a block to the path in its first line's comment."""
    Path(text.splitlines()[0].removeprefix("# ")).write_text(text)


def apply_diff(text):
    header, *lines = text.splitlines(keepends=True)
    path = Path(header.removeprefix("--- ").strip())
    old, new = ("".join(line[1:] for line in lines if line[0] in kept) for kept in (" -", " +"))
    assert path.read_text().count(old) == 1
    path.write_text(path.read_text().replace(old, new))


def lay_out_a_clone():
    """Copy the examples here, and put a tiny stand-in for SmolLM2 in a folder with the name that it has on the Hub."""
    shutil.copytree(ROOT / "examples", "examples")
    backend = tokenizers.ByteLevelBPETokenizer()
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    backend.train(["examples/data/chats-train.jsonl"], vocab_size=700, special_tokens=special, show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(backend.to_str()),
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        model_input_names=["input_ids", "attention_mask"],
    )
    transformers.set_seed(0)
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    model = transformers.AutoModelForCausalLM.from_config(config("llama", tie_word_embeddings=True, **sizes))
    for part in (tokenizer, model):
        part.save_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


def press_ctrl_c_during(command, step):
    """Run a command, which must stop and save when it gets Ctrl-C in this step."""

    def press(self, args, state, control, **_):
        if state.global_step == step - 1:
            signal.raise_signal(signal.SIGINT)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transformers.DefaultFlowCallback, "on_step_begin", press)
        assert main(anychip_words(command)) == 130
