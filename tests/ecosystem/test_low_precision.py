"""Quantised weights through bitsandbytes, and fp8 through torchao's own emulation, on the CPU."""

from functools import partial

import peft
import pytest
import torch
import transformers

import anychip
from anychip.contracts import PrecisionOffer
from support import oracle
from support.tasks import COMPLETE
from support.trainers import build, extended, logged

pytestmark = pytest.mark.filterwarnings("error::anychip.AnychipWarning")

ROWS = COMPLETE.rows(16)
ACCUMULATING = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "verify": True}


def llama():
    return COMPLETE.model("llama", hidden_size=128, intermediate_size=128, num_hidden_layers=1)


@pytest.mark.parametrize(
    "quantisation", [{"load_in_4bit": True, "bnb_4bit_compute_dtype": torch.bfloat16}, {"load_in_8bit": True}]
)
def test_qlora_is_probed_and_verified(quantisation):
    def model():
        config = transformers.BitsAndBytesConfig(**quantisation)
        base = transformers.AutoModelForCausalLM.from_pretrained("base", quantization_config=config, device_map="cpu")
        torch.manual_seed(0)
        return peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))

    llama().save_pretrained("base")
    trainer = build(model(), extended(**ACCUMULATING), ROWS)
    trainer.train()
    assert (trainer.plan["loss"].value, trainer.plan["verification"].value) == (
        "a mean over predicted tokens",
        "passed",
    )
    assert logged(trainer) == pytest.approx(oracle.train(model(), ROWS, 8), rel=5e-3)


def test_8_bit_adamw_updates_master_weights_and_resumes():
    settings = {"optim": "adamw_bnb_8bit", "learning_rate": 1e-5, "master_weights": True, "save_steps": 2}
    first = build(llama().bfloat16(), extended(**settings, save_strategy="steps"), ROWS)
    first.train()
    second = build(llama().bfloat16(), extended(**settings), ROWS)
    second.train("out/checkpoint-2")
    ours, theirs = (each.optimizer.state[each.model.model.layers[0].mlp.up_proj.weight] for each in (second, first))
    assert (ours["state1"].dtype, ours["master_weight"].dtype) == (torch.uint8, torch.float32)
    assert torch.equal(ours["master_weight"], theirs["master_weight"])


@pytest.mark.parametrize("recomputes", [False, True])
def test_cudas_fp8_precision_under_emulation(recomputes):
    from anychip_cuda.fp8 import Fp8

    class OnTheCpu:
        @anychip.hookimpl
        def anychip_precisions(self, backend):
            return [PrecisionOffer(name="fp8", support="emulated", reason="a test", create=partial(Fp8, emulate=True))]

    anychip.register(OnTheCpu)
    runs = {
        precision: build(
            llama(), extended(**ACCUMULATING, precision=precision, gradient_checkpointing=recomputes), ROWS
        )
        for precision in ("fp8", "bf16")
    }
    for trainer in runs.values():
        trainer.train()
    plan, expected = runs["fp8"].plan, oracle.train(llama(), ROWS, 8)
    assert (plan["layers in fp8"].value, plan["verification"].value) == (5, "passed")
    assert logged(runs["fp8"]) == pytest.approx(expected, rel=0.02)
    assert logged(runs["fp8"]) != logged(runs["bf16"])
    runs["fp8"].save_model("saved")
    oracle.assert_same_weights(transformers.AutoModelForCausalLM.from_pretrained("saved"), runs["fp8"].model, 0)


def test_an_optimizer_with_4_bit_state_resumes():
    def trained(resume):
        args = extended(optim="adamw_torch_4bit", learning_rate=1e-3, save_strategy="steps", save_steps=1, max_steps=2)
        trainer = build(llama(), args, ROWS)
        with torch.compiler.set_stance("force_eager"):
            trainer.train(resume)
        return trainer.model

    oracle.assert_same_weights(trained(None), trained("out/checkpoint-1"), 0)
