"""`anychip train` on a base model that bitsandbytes holds in 4 or 8 bits."""

import dataclasses
import subprocess
import sys

import peft
import pytest
import torch
import transformers

from anychip.cli import main
from anychip.planning.skeleton import skeleton_of
from anychip.recipes import models
from anychip.recipes.settings.job import Job
from support.commands import changed, completion_command, logged, results, weights, write_language_model
from support.files import train_command

pytestmark = pytest.mark.usefixtures("undrawn")


@pytest.mark.parametrize("bits", [4, pytest.param(8, marks=pytest.mark.exhaustive)])
def test_qlora_learns_resumes_and_merges_into_the_original_weights(bits, capsys):
    steps = ["--max-steps=4", "--save-steps=2", "--eval-on-start", "--lr=0.02", "--samples=1"]
    command = completion_command(f"--load-in-{bits}bit", "--lora", *steps, family="llama")
    assert main(command) == 0
    assert results()["eval_loss"] < logged("eval_loss")[0]
    shown = capsys.readouterr().out
    assert "into the original, unquantised weights" in shown
    assert "generated" in shown
    base = transformers.AutoModelForCausalLM.from_pretrained("lm")
    torch.testing.assert_close(
        weights(), peft.PeftModel.from_pretrained(base, "out/adapter").merge_and_unload().state_dict()
    )

    assert main([*command, "--resume-from-checkpoint=out/checkpoint-2", "--output-dir=resumed"]) == 0
    assert changed("resumed", "out") == []
    assert main(["train", "--from-run=out", "--model=out/checkpoint-4", "--eval-only", "--output-dir=scores"]) == 0
    assert results("scores")["eval_loss"] == pytest.approx(results()["eval_loss"], rel=1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantised_model_is_evaluated_without_adapters(bits):
    assert main(completion_command("--eval-only", "--output-dir=exact")) == 0
    assert main(completion_command("--eval-only", f"--load-in-{bits}bit")) == 0
    assert 0 < abs(results()["eval_loss"] - results("exact")["eval_loss"]) < 0.1


@pytest.mark.exhaustive
def test_a_classifiers_new_head_is_not_quantised():
    assert main(train_command("--load-in-4bit", "--lora", "--dtype=bf16", "--max-steps=2")) == 0
    assert {weight.dtype for weight in weights().values()} == {torch.bfloat16}
    assert main(train_command("--load-in-4bit", "--lora", "--dry-run", "--output-dir=none")) == 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("loading", ["--load-in-4bit", "--dtype=fp32"])
def test_an_adapter_is_trained_further_under_full_sharding_as_in_one_process(loading):
    steps = ["--max-steps=2", "--optim=sgd", "--lr=0.5", "--effective-batch-size=4", "--eval-on-start"]
    command = completion_command(loading, "--lora", *steps, family="llama")
    assert main([*command, "--no-merge", "--output-dir=first"]) == 0
    assert main([*command, "--model=first"]) == 0
    sharded = [*command, "--model=first", "--output-dir=sharded", "--nproc=2", "--fully-shard"]
    done = subprocess.run([sys.executable, "-m", "anychip", *sharded], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "no samples, since the model is sharded" in done.stdout
    assert logged("eval_loss", "sharded")[0] == pytest.approx(results("first")["eval_loss"], rel=1e-4)
    torch.testing.assert_close(weights("sharded"), weights(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_plan_counts_the_bytes_that_bitsandbytes_takes(bits):
    write_language_model(family="llama")
    job = Job(model="lm", lora=True, **{f"load_in_{bits}bit": True})

    def planned_bytes(job):
        request = models.ModelRequest(job, None, torch.device("cpu"), "fp32", may_shard=False)
        loaded = models.load_model(request, transformers.AutoModelForCausalLM, models.load_config(job, None))
        skeleton = skeleton_of(models.choose_trained_weights(job, None, loaded, "CAUSAL_LM"))
        return {name: weight.nbytes for name, weight in skeleton.state_dict().items()}

    assert planned_bytes(dataclasses.replace(job, dry_run=True)) == planned_bytes(job)
