"""Weights' types, adapters as the model, and merging, against what PEFT and transformers give by themselves."""

import errno
import shutil
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers

from anychip.cli import main
from anychip.recipes import merging, quantising
from anychip.recipes.remedies import remedy_for
from support.commands import changed, completion_command, logged, read_json, results, weights, write_language_model
from support.files import train_command

pytestmark = pytest.mark.usefixtures("undrawn")

BRIEFLY = ["--max-steps=2", "--lr=0.02", "--samples=0"]
IDS = torch.tensor([[1, 6, 7, 8]])


def load(folder, **keywords):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **keywords)


def saved_adapter(family="llama", **settings):
    """Write an adapter as a script would, and return its model's logits."""
    write_language_model(family=family)
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **settings)
    model = peft.get_peft_model(load("lm"), config).eval()
    model.save_pretrained("adapter")
    return model(IDS).logits


def test_an_adapter_is_kept_evaluated_trained_further_and_merged(capsys):
    command = completion_command(*BRIEFLY, "--lora-rank=2", "--special-tokens=<say>", "--separator=<say>")
    assert main([*command, "--no-merge"]) == 0
    assert not list(Path("out").glob("model*"))
    assert "anychip merge out" in capsys.readouterr().out

    assert main([*command, "--model=out", "--output-dir=more", "--eval-on-start"]) == 0
    assert logged("eval_loss", "more")[0] == pytest.approx(results()["eval_loss"], rel=1e-5)
    assert results("more")["eval_loss"] < results()["eval_loss"]

    Path("lm").rename("moved")
    assert main(["merge", "more/checkpoint-2", "merged"]) == 2
    assert "Give that model's folder or name as --base-model" in capsys.readouterr().err
    assert main(["merge", "more/checkpoint-2", "merged", "--base-model=moved"]) == 0
    assert changed("merged", "more") == []
    assert main([*command, "--model=merged", "--eval-only", "--output-dir=scores"]) == 0
    assert results("scores")["eval_loss"] == pytest.approx(results("more")["eval_loss"], rel=1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "settings", "is_tied"),
    [
        ("llama", {"target_modules": "all-linear", "use_dora": True}, False),
        ("gpt2", {"target_modules": ["c_attn"], "modules_to_save": ["ln_f"]}, True),
        ("gpt2", {"target_modules": ["c_attn", "lm_head"]}, False),
    ],
)
def test_a_merge_in_parts_computes_what_the_adapter_did(family, settings, is_tied, monkeypatch):
    expected = saved_adapter(family, **settings)
    monkeypatch.setattr(merging, "PART_BYTES", 1)
    assert main(["merge", "adapter", "merged"]) == 0
    assert len(list(Path("merged").glob("model-*-of-00003.safetensors"))) == 3
    model, report = load("merged", output_loading_info=True)
    assert not any(report.values())
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == is_tied
    torch.testing.assert_close(model(IDS).logits, expected)


def test_a_merge_replaces_nothing_and_leaves_nothing_half_written(monkeypatch, capsys):
    saved_adapter()
    transformers.AutoModelForCausalLM.from_config(load("lm", num_hidden_layers=1).config).save_pretrained("shallow")
    shutil.copytree("adapter", "stopped/checkpoint-3")
    Path("empty").mkdir()
    before = sorted(Path().rglob("*"))

    def refusal(*words):
        assert main(["merge", *words]) == 2
        assert sorted(Path().rglob("*")) == before
        return capsys.readouterr().err

    def fill_the_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    assert "a merge replaces nothing" in refusal("adapter", "lm")
    assert "holds no adapter. It is an ordinary model already" in refusal("lm", "merged")
    assert "there is no such folder" in refusal("./nowhere", "merged")
    assert f"Give a checkpoint, such as {Path('stopped/checkpoint-3')}" in refusal("stopped", "merged")
    assert "has no place for" in refusal("adapter", "merged", "--base-model=shallow")
    monkeypatch.setattr(merging, "_name_parts", fill_the_disk)
    assert "The disk is full" in refusal("adapter", "merged")
    assert "The disk is full" in refusal("adapter", "empty")


def test_a_merge_into_a_mounted_folder_needs_no_room_outside_it(monkeypatch):
    expected = saved_adapter()
    Path("volume").mkdir()
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage if path.name == "volume" else usage._replace(free=0))
    assert main(["merge", "adapter", "volume"]) == 0
    assert not list(Path("volume").glob("_*"))
    torch.testing.assert_close(load("volume")(IDS).logits, expected)


def test_an_adapter_that_cannot_be_merged_is_refused_before_training(capsys):
    command = completion_command(*BRIEFLY, "--model=adapter", family="llama")
    saved_adapter(layer_replication=[[0, 2], [1, 2]])
    for words, remedy in ((command, "Give --no-merge"), (["merge", "adapter", "out"], "Load it in a script")):
        assert main(words) == 2
        assert f"blocks that share their weights. {remedy}" in capsys.readouterr().err
        assert not Path("out").exists()


@pytest.mark.exhaustive
def test_a_classifiers_checkpoint_merges_with_its_classes():
    assert main(train_command("--max-steps=1", "--lora", "--lr=0.01")) == 0
    assert main(["merge", "out/checkpoint-1", "named", "--dtype=bf16"]) == 0
    assert read_json("named/config.json")["id2label"] == read_json("out/config.json")["id2label"]
    torch.testing.assert_close(weights("named"), weights(), atol=0.01, rtol=0.01, check_dtype=False)
    assert {weight.dtype for weight in weights("named").values()} == {torch.bfloat16}

    shutil.copytree("out/adapter", "of_a_script", ignore=shutil.ignore_patterns("anychip*"))
    assert main(["merge", "of_a_script", "numbered"]) == 0
    assert changed("numbered", "out") == []


def test_a_type_in_the_overrides_is_loaded_saved_and_recorded():
    overrides = ['--config-overrides={"dtype": "bfloat16"}', "--attn-implementation=eager"]
    assert main(completion_command(*BRIEFLY, *overrides, "--save-strategy=no")) == 0
    assert {weight.dtype for weight in weights().values()} == {torch.bfloat16}
    record = read_json("out/anychip_run.json")
    assert (record["settings"]["dtype"], record["plan"]["model"]["value"]) == ("bfloat16", "bfloat16")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--load-in-4bit"], "Add --lora"),
        (["--load-in-4bit", "--load-in-8bit", "--lora"], "Give either --load-in-4bit or"),
        (["--load-in-8bit", "--lora"], "pip install 'anychip[bitsandbytes]'"),
        (["--no-merge"], "there is none. Give --lora"),
        (["--base-model=lm"], "--model is no adapter"),
        (['--config-overrides={"dtype": "int8"}'], "dtype in --config-overrides is 'int8'"),
        (["--attn-implementation=quick"], "Give --attn-implementation sdpa or eager"),
        (["--model=adapter", "--lora-rank=3"], "has --lora-rank 8"),
        (["--model=adapter", "--no-lora"], "is trained further as it is"),
        (["--model=adapter", "--special-tokens=<new>"], "has no embedding for '<new>'"),
        (["--model=packed", "--lora"], "could not be merged into it. Give --no-merge"),
        (["--model=cut"], "A file of weights is damaged"),
    ],
)
def test_what_could_not_be_trained_or_saved_is_refused_first(flags, message, monkeypatch, capsys):
    command = completion_command(*flags, family="llama")
    peft.LoraConfig(base_model_name_or_path="lm", target_modules=["q_proj"]).save_pretrained("adapter")
    config = transformers.AutoConfig.from_pretrained("lm")
    config.quantization_config = {"quant_method": "gptq", "bits": 4}
    config.save_pretrained("packed")
    Path(shutil.copytree("lm", "cut"), "model.safetensors").write_bytes(b"\1")
    monkeypatch.setattr(quantising, "find_spec", lambda name: None)
    assert main(command) == 2
    assert message in capsys.readouterr().err
    assert not Path("out").exists()


def test_a_disk_too_small_for_the_model_is_refused_first(monkeypatch, capsys):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**6, free=1000))
    assert main(completion_command("--lora")) == 2
    assert "--no-merge saves only the adapter" in capsys.readouterr().err
    assert not Path("out").exists()


def test_generation_settings_that_transformers_would_not_save_do_not_lose_the_model():
    command = completion_command(*BRIEFLY, "--lora", "--save-strategy=no")
    Path("lm/generation_config.json").write_text('{"temperature": 0.6, "repetition_penalty": 1.1}')
    assert main(command) == 0
    saved = read_json("out/generation_config.json")
    assert (saved.get("temperature"), saved["repetition_penalty"]) == (None, 1.1)


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        (torch.OutOfMemoryError("CUDA"), "--dtype bf16"),
        (MemoryError(), "--dtype bf16"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), "--dtype bf16"),
        (ImportError("FlashAttention2 has been toggled on, but it cannot be used"), "pip install flash-attn"),
        (ImportError("Using `bitsandbytes` 4-bit quantization requires bitsandbytes"), "anychip[bitsandbytes]"),
        (ImportError("This model requires the timm library"), "the package that it needs"),
        (OSError("me/flash-attn-test is not a local folder"), "Give a name on the Hugging Face Hub"),
        (KeyError("rope_type"), "--config-overrides"),
    ],
)
def test_the_remedy_fits_what_failed_in_loading(error, remedy, monkeypatch, capsys):
    def fail(*_, **__):
        raise error

    command = completion_command()
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", fail)
    assert main(command) == 2
    shown = capsys.readouterr().err
    assert remedy in shown
    assert ("Give a name on" in shown) == isinstance(error, OSError)


def test_the_cause_behind_an_error_decides_its_remedy():
    error = OSError("Cannot download the model")
    error.__cause__ = OSError(errno.ENOSPC, "No space left on device")
    assert "The disk is full" in remedy_for(error)
