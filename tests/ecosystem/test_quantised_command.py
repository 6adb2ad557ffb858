"""`anychip train` on a base model that bitsandbytes holds in 4 or 8 bits."""

import peft
import pytest
import torch
import transformers

from anychip.cli import main
from support.commands import changed, completion_command, logged, results, weights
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
