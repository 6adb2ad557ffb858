"""Speed-ups on weights that bitsandbytes and torchao have quantised, on the CPU."""

import peft
import pytest
import torch
import transformers

from support import oracle
from support.offered_speedups import offer, slightly_wrong
from support.speedups import used
from support.tasks import COMPLETE
from support.trainers import build, extended, logged

ROWS = COMPLETE.rows(8, longest=40)


def loaded(config=None):
    return transformers.AutoModelForCausalLM.from_pretrained(
        "base", quantization_config=config, device_map="cpu", dtype=torch.bfloat16
    )


def with_torchao():
    from torchao.quantization import Int8WeightOnlyConfig

    return loaded(transformers.TorchAoConfig(Int8WeightOnlyConfig()))


BASES = {
    "4-bit": lambda: loaded(transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16)),
    "8-bit": lambda: loaded(transformers.BitsAndBytesConfig(load_in_8bit=True)),
    "torchao": with_torchao,
}


@pytest.mark.parametrize("base", BASES)
def test_lora_on_quantised_weights_gets_those_that_are_exact(base):
    def model():
        quantised = BASES[base]()
        torch.manual_seed(0)
        return peft.get_peft_model(quantised, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))

    offer({"wrong": slightly_wrong})
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 3, "initializer_range": 0.1}
    COMPLETE.model("llama", **sizes).save_pretrained("base")
    trainer = build(model(), extended(speedups=True, gradient_checkpointing=True), ROWS)
    trainer.train()
    assert used(trainer) == {"packing", "labelled_head", "lean_lora"}
    assert "it changed the result on a few examples" in trainer.plan["speed-up wrong"].reason
    expected = model()
    assert logged(trainer) == pytest.approx(oracle.train(expected, ROWS, 4), rel=5e-3)
    trainer = build(trainer.model, extended(speedups=["packing", "labelled_head", "lean_lora"]))
    assert trainer.evaluate(ROWS)["eval_loss"] == pytest.approx(oracle.evaluate(expected, ROWS), rel=5e-3)
    assert used(trainer, "evaluation speed-up ") == {"packing", "labelled_head", "lean_lora"}
