"""Cases for two processes that need other libraries."""

import os
from contextlib import nullcontext
from pathlib import Path

import datasets
import optuna
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from anychip import AnychipError, AnychipWarning, adapt
from distributed import CONTEXT, FULL, PIPELINE, SEQUENCE, TENSOR
from distributed.as_stock import STOCK
from distributed.cases import case
from distributed.layouts import saved
from distributed.tensor_parallel import SLICES, register_backends
from support import oracle
from support.libraries import dpo, embedding, sft, stock, texts, trl_trainer
from support.tasks import CAUSAL, CLASSIFY
from support.trainers import build, extended, logged, plain

BEST = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "pearson_cosine"}
ROWS = CLASSIFY.rows(24)


def dpo_from_disk(wrap, **settings):
    """TRL hands precomputed values from rank 0 to the others in a file beside the data."""
    with extended().main_process_first():
        if not Path("pairs").exists():
            texts("prompt", "chosen", "rejected").save_to_disk("pairs")
    return dpo(wrap, rows=datasets.load_from_disk("pairs"), **settings)


@case("ecosystem", sft=(sft, {}), dpo=(dpo_from_disk, {"precompute_ref_log_probs": True}), embedding=(embedding, BEST))
def zero_1_and_a_resume(make, settings):
    def run(folder, resume=None):
        steps = {"per_device_train_batch_size": 3, "save_strategy": "steps", "save_steps": 3, "max_steps": 4}
        trainer = make(adapt, output_dir=folder, zero_1=True, **steps, **settings)
        trainer.train(resume)
        return trainer

    whole = run("whole")
    held = sum(state["exp_avg"].numel() for state in whole.optimizer.state.values())
    assert 0 < held < 0.7 * sum(weight.numel() for weight in whole.model.parameters())
    oracle.assert_same_weights(run("resumed", "whole/checkpoint-3").model, whole.model, 0)
    assert len(logged(whole, "eval_pearson_cosine")) == (2 if make is embedding else 0)


#: One process repeats these with whole batches, and compares.
WITH_SGD = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0.0, "dropout": 0.0, "dataloader_drop_last": True}


@case("ecosystem", sft=(sft,), dpo=(dpo,), embedding=(embedding,))
def weights_to_compare(make):
    trainer = make(adapt, per_device_train_batch_size=2, effective_batch_size=5, zero_1=True, max_steps=3, **WITH_SGD)
    trainer.train()
    trainer.save_model()


@case("ecosystem", dtensor=({},), slices=(SLICES,))
def trls_chunked_loss_reads_a_sharded_head(how):
    register_backends()
    settings = {"effective_batch_size": 4, "per_device_train_batch_size": 2, "max_steps": 2, **WITH_SGD}
    trainers = [sft(adapt, **settings, **layout) for layout in ({}, SEQUENCE | how | {"shard_vocabulary": True})]
    for trainer in trainers:
        trainer.train()
    assert trainers[1].plan["vocabulary shards"].value == 2
    oracle.assert_same_weights(saved(trainers[1], trainers[0].model), trainers[0].model)


@case("ecosystem")
def a_model_that_could_not_be_saved_is_not_sharded():
    with pytest.raises(AnychipError, match="Sharding a SentenceTransformer.*Use zero_1=True"):
        embedding(adapt, fully_shard=True).train()


def quantised(family="llama", trained_biases="none", **settings):
    """A LoRA model on quantised weights, with biases."""
    with extended().main_process_first():
        if not Path("base").exists():
            CAUSAL.model(family, hidden_size=64, intermediate_size=64, attention_bias=True).save_pretrained("base")
    config = transformers.BitsAndBytesConfig(**settings)
    base = transformers.AutoModelForCausalLM.from_pretrained(
        "base", quantization_config=config, device_map="cpu", dtype=torch.float32
    )
    torch.manual_seed(0)
    adapters = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False, bias=trained_biases)
    return peft.get_peft_model(base, adapters)


NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
AS_PEFT_ADVISES = {"bnb_4bit_quant_storage": torch.bfloat16, "bnb_4bit_use_double_quant": True}


@case("ecosystem", in_bytes=(NF4, {}), in_bf16=(NF4 | AS_PEFT_ADVISES, {"gradient_checkpointing": True}))
def qlora_under_full_sharding(quantisation, settings):
    def run(folder, resume=None):
        each_step = {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "eval_steps": 1}
        args = extended(**FULL, **settings, **each_step, output_dir=folder, verify=resume is None)
        trainer = build(quantised(**quantisation), args, rows, eval_dataset=rows[:5])
        trainer.train(resume)
        return trainer, load_file(f"{folder}/checkpoint-2/adapter_model.safetensors")

    rows, expected = CAUSAL.rows(16), quantised(**quantisation)
    trainer, adapter = run("whole")
    assert trainer.plan["verification"].value == "passed"
    assert logged(trainer) == pytest.approx(oracle.train(expected, rows, 8), abs=1e-4)
    assert logged(trainer, "eval_loss")[-1] == pytest.approx(oracle.evaluate(expected, rows[:5]), rel=5e-3)
    oracle.assert_same_weights(adapter, peft.get_peft_model_state_dict(expected), 1e-4)
    oracle.assert_same_weights(run("resumed", "whole/checkpoint-1")[1], adapter, 0)
    packed = trainer.model.base_model.model.model.layers[0].mlp.up_proj.weight
    assert packed.to_local().nbytes == 64 * 64 // 2 // 2
    assert trainer.model.state_dict().keys() == expected.state_dict().keys()


@case("ecosystem", in_4_bits=(NF4, "adamw_bnb_8bit"), in_8_bits=({"load_in_8bit": True}, "adafactor"))
def qlora_in_a_pipeline(quantisation, optimizer):
    """Also with the optimizers that need full matrices. Each step is the two micro-batches of data parallel."""

    def run(folder, resume=None, **settings):
        each_step = {"save_strategy": "steps", "save_steps": 1, "optim": optimizer, "learning_rate": 1e-3}
        trainer = build(quantised(**quantisation), extended(**settings, **each_step, output_dir=folder), rows)
        trainer.train(resume)
        return trainer, load_file(f"{folder}/checkpoint-2/adapter_model.safetensors")

    rows, pipeline = CAUSAL.rows(16), {**PIPELINE, "gradient_accumulation_steps": 2}
    (trainer, adapter), (expected, _) = run("whole", **pipeline, verify=quantisation is NF4), run("data")
    assert trainer.plan["verification"].value == ("passed" if quantisation is NF4 else "off")
    assert logged(trainer) == pytest.approx(logged(expected), abs=1e-3)
    oracle.assert_same_weights(run("resumed", "whole/checkpoint-1", **pipeline)[1], adapter, 0)
    sizes = [block.mlp.up_proj.weight.numel() for block in trainer.model.get_base_model().model.layers]
    assert [size > 0 for size in sizes] == [stage == trainer.args.process_index for stage in (0, 1)]


@case("ecosystem", padded=({},), packed=({"padding_free": True, "max_length": None},))
def sft_under_context_parallel(settings):
    """TRL calls the decoder without its head, and computes the loss from the hidden states."""
    whole, sharded = (
        sft(adapt, effective_batch_size=4, max_steps=2, **layout, **settings, **WITH_SGD) for layout in ({}, CONTEXT)
    )
    for trainer in (whole, sharded):
        trainer.train()
    oracle.assert_same_weights(sharded.model, whole.model)
    assert logged(sharded) == pytest.approx(logged(whole), abs=1e-5)
    assert sharded.evaluate()["eval_loss"] == pytest.approx(whole.evaluate()["eval_loss"], abs=1e-5)


@case("ecosystem")
def qlora_under_context_parallel():
    rows, expected = CAUSAL.rows(8), quantised(**NF4)
    trainer = build(quantised(**NF4), extended(**CONTEXT), rows)
    trainer.train()
    assert logged(trainer) == pytest.approx(oracle.train(expected, rows, 4), abs=1e-4)
    oracle.assert_same_weights(*map(peft.get_peft_model_state_dict, (trainer.model, expected)), 1e-4)


@case("ecosystem")
def qlora_under_full_sharding_and_mixed_precision():
    """Packed weights that are stored as fp32 numbers must not be gathered in bf16."""
    quantisation = {**NF4, "bnb_4bit_compute_dtype": torch.bfloat16, "bnb_4bit_quant_storage": torch.float32}
    trainers = [build(quantised(**quantisation), extended(bf16=True, **each), CAUSAL.rows(16)) for each in (FULL, {})]
    for trainer in trainers:
        trainer.train()
    assert logged(trainers[0]) == pytest.approx(logged(trainers[1]), abs=1e-4)


@case(
    "ecosystem",
    weights_in_8_bits=({"load_in_8bit": True}, "cannot shard the 8-bit layer.*load_in_4bit=True"),
    biases=(NF4 | {"bnb_4bit_compute_dtype": torch.bfloat16, "trained_biases": "all"}, "cannot train the bias"),
)
def quantisation_that_full_sharding_refuses(quantisation, message):
    with pytest.raises(AnychipError, match=message):
        build(quantised(**quantisation), extended(**FULL), CAUSAL.rows(8)).train()


@case("ecosystem")
def quantisation_that_tensor_parallel_refuses():
    with pytest.raises(AnychipError, match="cannot shard the quantised layer.*fully_shard=True"):
        build(quantised("bert", **NF4), extended(**TENSOR), CAUSAL.rows(8)).train()


@case("ecosystem", bnb=("adamw_bnb_8bit", FULL), paged=("paged_adamw_32bit", TENSOR), ao=("adamw_torch_8bit", FULL))
def a_low_bit_optimizer_is_refused_for_a_sharded_model(name, layout):
    with pytest.raises(AnychipError, match="AdamW.* cannot be used with fully_shard.*optim='adamw_torch'"):
        build(CAUSAL.model("llama"), extended(**layout, optim=name), CAUSAL.rows(8)).train()


@case("ecosystem")
def reports():
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{Path('mlflow.db').resolve()}"
    args = extended(report_to=["tensorboard", "mlflow"], logging_dir="board", eval_strategy="epoch", zero_1=True)
    trainer = build(CLASSIFY.model("bert"), args, ROWS, eval_dataset=ROWS)
    trainer.train()
    trainer.save_state()


@case("ecosystem")
def a_search_that_prunes_a_trial():
    class SecondTrial(optuna.pruners.BasePruner):
        def prune(self, study, trial):
            return trial.number == 1

    args = plain(eval_strategy="steps", eval_steps=1)
    trainer = build(None, args, ROWS, eval_dataset=ROWS, model_init=lambda: CLASSIFY.model("bert"))
    best = trainer.hyperparameter_search(
        lambda trial: {"learning_rate": trial.suggest_float("learning_rate", 0.01, 0.1)},
        n_trials=3,
        backend="optuna",
        pruner=SecondTrial(),
    )
    assert best.run_id in ("0", "2") if args.process_index == 0 else best is None
    rates = trainer.runtime.collectives.all_gather_object(args.learning_rate)
    assert rates[0] == pytest.approx(rates[1])
    assert trainer.state.global_step == 3


TRL = ("SFT", "DPO", "KTO", "Reward", "GRPO", "RLOO", "Distillation")


@case("ecosystem", **{name: (name, False) for name in TRL}, exhaustive=["RLOO"])
@case("ecosystem", **{f"{name}_stream": (name, True) for name in TRL}, exhaustive=["DPO_stream", "Reward_stream"])
def trl_accumulates_and_resumes_as_its_stock_run(name, stream):
    def run(wrap, folder, resume=None):
        settings = {**STOCK, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0.0, "output_dir": folder}
        steps = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 3}
        trainer = trl_trainer(name, wrap, stream, save_strategy="steps", save_steps=2, **settings, **steps)
        # KTO's loss is a function of the whole batch.
        with pytest.warns(AnychipWarning, match="whole batch") if name == "KTO" and wrap is adapt else nullcontext():
            trainer.train(resume)
        return trainer

    theirs, ours = run(stock, "stock"), run(adapt, "ours")
    assert min(logged(theirs, "grad_norm")) > 0
    assert logged(ours, "grad_norm") == pytest.approx(logged(theirs, "grad_norm"), rel=1e-4)
    oracle.assert_same_weights(ours.model, theirs.model)
    oracle.assert_same_weights(run(adapt, "resumed", "ours/checkpoint-2").model, ours.model, 0)
