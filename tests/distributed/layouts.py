"""Every layout computes what one process would."""

from unittest import mock

import numpy as np
import peft
import pytest
import torch
import transformers
from accelerate import ParallelismConfig
from safetensors.torch import load_file
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from anychip import AnychipError, Runtime, Trainer, hookimpl, portable, register
from anychip.portable.model_parallel import DTensorModelParallel
from distributed import COMBINED, FULL, GROUPS, LAYOUTS, RANK, SIZE, TENSOR, ZERO, each
from distributed.cases import case
from support import oracle
from support.plugins import register_backend
from support.tasks import CAUSAL, CLASSIFY, COMPLETE, MASKED, Stream, collate
from support.trainers import ADAMW, build, extended, logged, plain

STEP = {"effective_batch_size": 14, "per_device_train_batch_size": 3, "per_device_eval_batch_size": 2}


def saved(trainer, like):
    trainer.save_model("model")
    trainer.runtime.collectives.barrier()
    return type(like).from_pretrained("model")


def local_size(tensors):
    return sum(getattr(tensor, "_local_tensor", tensor).numel() for tensor in tensors)


def matches_the_oracle(layout, task, family, count=37, **settings):
    rows, held_out, expected = task.rows(count), task.rows(9, seed=1), task.model(family)
    args = extended(**STEP, **layout, max_grad_norm=1.5, **settings)
    trainer = build(task.model(family, seed=RANK), args, rows)
    trainer.train()
    assert logged(trainer) == pytest.approx(oracle.train(expected, rows, 14, max_norm=1.5), abs=1e-5)
    output = trainer.predict(held_out)
    assert output.metrics["test_loss"] == pytest.approx(oracle.evaluate(expected, held_out), abs=1e-5)
    reloaded = saved(trainer, expected)
    oracle.assert_same_weights(reloaded, expected)
    assert reloaded.config.architectures == [type(expected).__name__]
    with torch.no_grad():
        for row, predicted in zip(held_out, output.predictions, strict=True):
            logits = reloaded(**collate([row])).logits[0]
            np.testing.assert_allclose(predicted[: len(logits)], logits, atol=2e-5)
    return trainer


@case(2, **each(LAYOUTS))
@case(4, **each(LAYOUTS | COMBINED), exhaustive=["tensor+full"])
def classifier(layout):
    trainer = matches_the_oracle(layout, CLASSIFY, "bert")
    assert (trainer.args.world_size, trainer.args.process_index, trainer.args.should_save) == (SIZE, RANK, RANK == 0)
    whole = CLASSIFY.model("bert").num_parameters()
    shards_weights = layout.keys() - ZERO.keys()
    assert (local_size(trainer.model.parameters()) < 0.8 * whole) == bool(shards_weights)


@case(2, **each(LAYOUTS), exhaustive=["zero"])
@case(4, **each(LAYOUTS | COMBINED), exhaustive=["tensor+zero"])
def language_model(layout):
    model = matches_the_oracle(layout, COMPLETE, "gpt2").model
    assert model.lm_head.weight is model.transformer.wte.weight


@case(2, llama=(CAUSAL, "llama"), qwen3=(CAUSAL, "qwen3"), phi3=(CAUSAL, "phi3"), mixtral=(CAUSAL, "mixtral"))
@case(2, roberta=(MASKED, "roberta"))
def tensor_parallel_families(task, family):
    assert matches_the_oracle(TENSOR, task, family, count=20).plan["layers cut"].value >= 8


@case(2)
def a_users_tensor_parallel_plan():
    plan = {"ffn.lin1": "colwise", "ffn.lin2": "rowwise", "classifier": "colwise_gather_output"}
    trainer = matches_the_oracle(TENSOR | {"tensor_parallel_plan": plan}, CLASSIFY, "distilbert", count=20)
    assert trainer.plan["layers cut"].value == 3


@case(2, **each(LAYOUTS), exhaustive=["zero"])
def activation_checkpointing(layout):
    checkpointing = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}
    matches_the_oracle(layout, CAUSAL, "llama", count=20, **checkpointing)


@case(2, plain=({},), use_cpu=({"use_cpu": True},), gloo=({"ddp_backend": "gloo"},), fsdp=({"fsdp": "full_shard"},))
def plain_arguments(settings):
    rows, expected = CLASSIFY.rows(37), CLASSIFY.model("llama")
    trainer = build(CLASSIFY.model("llama"), plain(gradient_accumulation_steps=2, **settings), rows)
    trainer.train()
    assert logged(trainer) == pytest.approx(oracle.train(expected, rows, 8 * SIZE), abs=1e-5)
    oracle.assert_same_weights(saved(trainer, expected), expected)


@case(4)
def parallelism_config():
    config = ParallelismConfig(dp_shard_size=2, tp_size=2)
    plan = matches_the_oracle({"parallelism_config": config}, CAUSAL, "llama", count=20).plan
    assert (plan["fully_shard"].value, plan["tensor_parallel_size"].value) == (True, 2)
    assert "parallelism_config" in plan["fully_shard"].reason


@case(4, keyword=(GROUPS,), fsdp=({"fsdp": "hybrid_shard"},), exhaustive=["fsdp"])
def shard_groups_are_replicas_of_each_other(layout):
    """Each of the two nodes is a group."""
    trainer = matches_the_oracle(layout, COMPLETE, "gpt2", count=20)
    own = torch.cat([weight.to_local().detach().flatten() for weight in trainer.model.parameters()])
    assert len(own) == pytest.approx(trainer.model.num_parameters() / 2, rel=0.02)
    shards = trainer.runtime.collectives.all_gather_object(own.tolist())
    assert shards[0] == shards[2] != shards[1] == shards[3]


@case(2)
def deepspeeds_stage_2_lets_one_rank_run_the_model():
    class Sample(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if RANK == 0:
                model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=2)

    rows, expected = CAUSAL.rows(20), CAUSAL.model("llama")
    args = extended(**STEP, deepspeed={"zero_optimization": {"stage": 2}})
    trainer = build(CAUSAL.model("llama"), args, rows, callbacks=[Sample])
    trainer.train()
    oracle.train(expected, rows, 14)
    oracle.assert_same_weights(trainer.model, expected)


@case(2, data=({},), full=(FULL,))
def a_custom_loss_function(layout):
    def function(outputs, labels, num_items_in_batch):
        return (
            torch.nn.functional.cross_entropy(outputs.logits.transpose(1, 2), labels, reduction="sum")
            / num_items_in_batch
        )

    rows, expected = MASKED.rows(20), MASKED.model("bert")
    trainer = build(MASKED.model("bert"), extended(**STEP, **layout), rows, compute_loss_func=function)
    trainer.train()
    assert logged(trainer) == pytest.approx(oracle.train(expected, rows, 14), abs=1e-5)
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(oracle.evaluate(expected, rows), abs=1e-5)


@case(2, gpt2=("gpt2", ["c_attn", "c_proj"], TENSOR), llama=("llama", "all-linear", TENSOR))
@case(2, zero=("llama", "all-linear", ZERO))
@case(4, exhaustive=True, tensor_and_full=("llama", "all-linear", TENSOR | FULL))
def lora(family, targets, layout):
    def adapted():
        torch.manual_seed(0)
        config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, task_type="CAUSAL_LM")
        return peft.get_peft_model(CAUSAL.model(family), config)

    rows, expected = CAUSAL.rows(20), adapted()
    oracle.train(expected, rows, 14)
    settings = {**STEP, **layout, "save_strategy": "steps", "save_steps": 1}
    for resume in (None, "out/checkpoint-1"):
        build(adapted(), extended(**settings), rows).train(resume)
        reloaded = peft.PeftModel.from_pretrained(CAUSAL.model(family), "out/checkpoint-2")
        oracle.assert_same_weights(reloaded, expected)


@case(2, plain=(0, "none"), resized=(2, "none"), biases=(0, "all"))
def saving_an_adapter_gathers_only_what_is_saved(new_tokens, bias):
    def adapted():
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM.from_pretrained("base")
        model.resize_token_embeddings(model.config.vocab_size + new_tokens)
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, bias=bias)
        return peft.get_peft_model(model, config)

    if RANK == 0:
        CAUSAL.model("llama", attention_bias=True).save_pretrained("base")
        adapted().save_pretrained("expected")
    Runtime().collectives.barrier()
    trainer = build(adapted(), extended(**FULL))
    trainer.evaluate(CAUSAL.rows(2))
    with mock.patch.object(
        DTensorModelParallel, "gather", autospec=True, side_effect=DTensorModelParallel.gather
    ) as spy:
        trainer.save_model("adapter")
    names = [call.args[1] for call in spy.call_args_list]
    written, expected = (load_file(f"{folder}/adapter_model.safetensors") for folder in ("adapter", "expected"))
    assert {name.replace(".default", "") for name in names} == expected.keys()
    assert any("embed_tokens" in name for name in expected) == bool(new_tokens)
    torch.testing.assert_close(written, expected, rtol=0, atol=0)


@case(2, tensor=(TENSOR,))
@case(4, tensor_and_data=(TENSOR,))
def replicated_weights_stay_identical_with_dropout(layout):
    class Disturb(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            torch.rand(RANK + 1)

    trainer = build(CLASSIFY.model("bert", 0.3), extended(**ADAMW, **layout), CLASSIFY.rows(24), callbacks=[Disturb])
    trainer.train()
    whole = torch.cat([p.detach().flatten() for p in trainer.model.parameters() if not hasattr(p, "placements")])
    assert all(torch.equal(whole, theirs) for theirs in trainer.runtime.collectives.all_gather_object(whole))


@case(
    2,
    adamw=(torch.optim.AdamW, {}),
    adagrad=(torch.optim.Adagrad, {}),
    fp16=(torch.optim.RMSprop, {"fp16": True}),
    exhaustive=["adagrad"],
)
def zero_1_is_data_parallel_with_less_state(kind, settings):
    trainers = []
    for layout in ({}, ZERO):
        model = CLASSIFY.model("bert")
        groups = [{"params": model.bert.parameters()}, {"params": model.classifier.parameters(), "lr": 0.02}]
        optimizer = kind(groups, lr=0.001)
        given = (optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5))
        args = extended(**layout, **settings)  # Not clipped, since the norm of slices is summed in another order.
        trainers.append(build(model, args, CLASSIFY.rows(64), optimizers=given))
        trainers[-1].train()
    oracle.assert_same_weights(trainers[1].model, trainers[0].model, 0)
    assert not torch.equal(model.classifier.weight, CLASSIFY.model("bert").classifier.weight)
    held = sum(max(value.numel() for value in state.values()) for state in optimizer.state.values())
    assert held == pytest.approx(model.num_parameters() / SIZE, abs=1)


@case(2, **each(LAYOUTS))
@case(4, **each(COMBINED), groups=(GROUPS,), exhaustive=["tensor+zero"])
def resuming_is_exact_and_works_in_other_layouts(layout):
    # Adam's large epsilon keeps it from magnifying rounding in gradients that are zero in theory.
    settings = {**STEP, **ADAMW, "adam_epsilon": 1e-3, "weight_decay": 0.1, "save_strategy": "steps", "save_steps": 1}

    def run(name, how, resume=None, dropout=0.0):
        trainer = build(CAUSAL.model("gpt2", dropout), extended(**settings, **how, output_dir=name), CAUSAL.rows(30))
        trainer.train(resume)
        return transformers.GPT2LMHeadModel.from_pretrained(f"{name}/checkpoint-3")

    oracle.assert_same_weights(run("a", layout, None, 0.1), run("b", layout, "a/checkpoint-1", 0.1), 0)
    whole = run("c", layout)
    oracle.assert_same_weights(run("d", {} if layout else TENSOR, "c/checkpoint-1"), whole)


@case(2, full=(FULL,), tensor=(TENSOR,))
def the_best_model_is_loaded_into_a_sharded_one(layout):
    scores = iter([9, 1])
    best = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
    args = extended(**layout, **best, metric_for_best_model="score", num_train_epochs=2, effective_batch_size=8)
    rows, expected = CAUSAL.rows(8), CAUSAL.model("gpt2")
    trainer = build(
        CAUSAL.model("gpt2"), args, rows, eval_dataset=rows, compute_metrics=lambda _: {"score": next(scores)}
    )
    trainer.train()
    oracle.train(expected, rows, 8)
    oracle.assert_same_weights(saved(trainer, expected), expected)


class Branching(torch.nn.Module):
    """Each row uses one of two layers, and none uses the third."""

    def __init__(self, holder):
        super().__init__()
        torch.manual_seed(0)
        layers = [torch.nn.Linear(2, 1) for _ in range(3)]
        self.layers = holder(layers if holder is torch.nn.ModuleList else dict(zip("012", layers, strict=True)))

    def forward(self, features, branch, labels):
        layers = list(self.layers.children())
        outputs = torch.cat([layers[which](row) for row, which in zip(features, branch, strict=True)])
        return {"loss": (outputs - labels).square().mean()}


BRANCHING_ROWS = [{"features": [n / 9, 1.0], "branch": n % 3 // 2, "labels": n / 5} for n in range(9)]


@case(2, during_backward=({}, "during backward"), after_backward=({}, "after backward"))
@case(2, zero=(ZERO, None), full=(FULL, None))
def unused_parameters(layout, averaging):
    model, expected = Branching(torch.nn.ModuleDict), Branching(torch.nn.ModuleDict)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1, weight_decay=0.5) for each in (model, expected)]
    runtime = Runtime(**layout)
    if averaging == "after backward":
        runtime.collectives.data_parallel = lambda *_: None
    args = plain(per_device_train_batch_size=1)
    trainer = build(model, args, BRANCHING_ROWS, optimizers=(optimizers[0], None), runtime=runtime)
    trainer.train()
    oracle.train(expected, BRANCHING_ROWS, 2, optimizer=optimizers[1])
    oracle.assert_same_weights(
        {n: getattr(p, "full_tensor", p.detach)() for n, p in model.named_parameters()}, expected
    )
    assert averaging is None or trainer.plan["gradient averaging"].value == averaging


@case(2)
def full_sharding_refuses_processes_that_run_different_blocks():
    with pytest.raises(AnychipError, match="ran different blocks"):
        build(Branching(torch.nn.ModuleList), extended(**FULL, per_device_train_batch_size=1), BRANCHING_ROWS).train()


@case(2, data=({},), zero=(ZERO,))
def weights_that_are_unfrozen_during_training(layout):
    class Unfreeze(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            model.requires_grad_(True)

    rows, model, expected = CLASSIFY.rows(24), CLASSIFY.model("bert"), CLASSIFY.model("bert")
    for twin in (model, expected):
        twin.bert.requires_grad_(False)
    given = (torch.optim.SGD(model.parameters(), oracle.LEARNING_RATE), None)
    build(model, extended(**layout, max_steps=3), Stream(rows), optimizers=given, callbacks=[Unfreeze]).train()
    oracle.train(expected, rows[:8], 8, shuffle=False)
    oracle.train(expected.requires_grad_(True), rows[8:], 8, shuffle=False)
    oracle.assert_same_weights(model, expected)


@case(2)
def a_loss_that_calls_the_bare_model():
    class Bare(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return self.model(**inputs).loss

    rows, model, expected = CLASSIFY.rows(20), CLASSIFY.model("bert"), CLASSIFY.model("bert")
    build(model, extended(**STEP), rows, Bare).train()
    oracle.train(expected, rows, 14)
    oracle.assert_same_weights(model, expected)


@case(2)
def a_sharded_model_refuses_what_would_see_only_one_part():
    trainer = build(CLASSIFY.model("bert"), extended(**FULL), CLASSIFY.rows(8))
    trainer.train()
    with pytest.raises(AnychipError, match="trainer.save_model"):
        trainer.model.save_pretrained("part")
    with pytest.raises(AnychipError, match="reads a sharded weight"):
        trainer.runtime.backward(trainer.model.classifier.weight.sum())


@case(2, gpt2=(COMPLETE, "gpt2", {}))
@case(2, exhaustive=True, phi3=(CAUSAL, "phi3", {}), qwen3=(CAUSAL, "qwen3", {}))
@case(4, with_zero=(CLASSIFY, "bert", ZERO))
def tensor_parallel_on_plain_slices(task, family, more):
    """The way that XLA devices use, here on the CPU, where many more cases are affordable."""

    class Sliced:
        @hookimpl
        def anychip_model_parallel(self, backend):
            return [portable.tensor_parallel_offer()] if backend.name == "sliced" else []

        @hookimpl
        def anychip_collectives(self, backend):
            return [portable.collectives_offer("gloo")] if backend.name == "sliced" else []

        @hookimpl
        def anychip_zero_1(self, backend):
            return [portable.zero_1_offer()] if backend.name == "sliced" else []

    register(Sliced, "sliced")
    register_backend("sliced", priority=-5)
    layout = {**TENSOR, **more, "backend": "sliced"}
    model = matches_the_oracle(layout, task, family, count=20).model
    assert local_size(model.parameters()) < 0.8 * task.model(family).num_parameters()
    resuming_is_exact_and_works_in_other_layouts(layout)


@case(2)
def one_reduction_for_each_step():
    reductions, start = [], DistributedDataParallel.__init__

    def counting(self, *args, **keywords):
        start(self, *args, **keywords)
        self.register_comm_hook(None, lambda group, bucket: reductions.append(1) or allreduce_hook(group, bucket))

    with mock.patch.object(DistributedDataParallel, "__init__", counting):
        output = build(CLASSIFY.model("bert"), extended(**STEP), CLASSIFY.rows(37)).train()
    assert len(reductions) == output.global_step == 3
