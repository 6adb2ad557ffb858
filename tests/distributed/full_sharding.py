"""Full sharding under mixed precision and `torch_compile`."""

import copy
import gc
import weakref
from contextlib import contextmanager
from itertools import product
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers

from anychip import AnychipError, Runtime
from anychip.portable import gloo_shards
from distributed import FULL, RANK, SIZE, TENSOR
from distributed.cases import case
from support import oracle
from support.tasks import CAUSAL, CLASSIFY, collate
from support.trainers import build, extended, logged

RECOMPUTING = {"gradient_checkpointing": True}
REENTRANT = {**RECOMPUTING, "gradient_checkpointing_kwargs": {"use_reentrant": True}}


def full_weights(model):
    return {name: getattr(weight, "full_tensor", weight.detach)() for name, weight in model.named_parameters()}


@contextmanager
def sent_by(collective):
    """Yields the tensors that this rank sends, on the meta device."""
    sent, call = [], collective.__call__

    def noting(self, output_tensor, input_tensor, **keywords):
        sent.append(input_tensor.to("meta"))
        return call(self, output_tensor, input_tensor, **keywords)

    with mock.patch.object(collective, "__call__", noting):
        yield sent


@case(2, 4)
def direct_exchanges_give_what_gloos_collectives_give():
    gather, scatter, group = gloo_shards._DirectAllGather(), gloo_shards._DirectReduceScatter(), dist.group.WORLD

    def numbered(count, dtype):
        buffer = gather.allocate((count,), dtype=dtype, device=torch.device("cpu"))
        return buffer.copy_(torch.arange(count) * (RANK + 1))

    for length, dtype in product((0, 1, 5), (torch.float32, torch.bfloat16, torch.uint8)):
        ours = numbered(SIZE * length, dtype)
        own, theirs = ours.view(SIZE, length)[RANK], torch.empty_like(ours)
        dist.all_gather(list(theirs.view(SIZE, length)), own.clone())
        gather(ours, own, group)
        assert torch.equal(ours, theirs)
    for length, (op, divisor) in product((0, 1, 5), [(dist.ReduceOp.SUM, 1), (dist.ReduceOp.AVG, SIZE)]):
        ours, total = numbered(length, torch.float32), numbered(SIZE * length, torch.float32)
        scatter(ours, total.clone(), group, op)
        dist.all_reduce(total)
        assert torch.equal(ours, total.view(SIZE, length)[RANK] / divisor)


@case(2)
def full_sharding_holds_no_full_gradient_before_it_is_computed():
    runtime, seen = Runtime(**FULL), []
    model = runtime.prepare(CAUSAL.model("llama"))

    def look_during_backward(block, inputs, output):
        gathered = model.model.embed_tokens.weight
        output.register_hook(lambda _: seen.append(gathered.grad))

    model.model.layers[0].mlp.down_proj.register_forward_hook(look_during_backward)
    runtime.backward(model(**collate(CAUSAL.rows(2))).loss)
    assert seen == [None]
    assert model.model.embed_tokens.weight.grad.full_tensor().any()


@case(2, bf16=(CAUSAL, "llama", {"bf16": True}), fp16=(CLASSIFY, "bert", {"fp16": True, **RECOMPUTING}))
@case(2, reentrant=(CAUSAL, "gpt2", {"bf16": True, **REENTRANT}))
@case(4, with_tensor_parallel=(CAUSAL, "llama", {"bf16": True, **TENSOR}))
def full_sharding_changes_nothing_under_mixed_precision(task, family, settings):
    """The probes before the first step need fp32, or they would not find how the loss is weighted."""

    def run(layout):
        steps = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "speedups": False}
        trainer = build(task.model(family), extended(**steps, **settings, **layout), task.rows(16))
        trainer.train()
        losses = [*logged(trainer), trainer.evaluate(task.rows(4))["eval_loss"]]
        return full_weights(trainer.model), losses, trainer.plan["loss"].value

    (weights, losses, weighting), expected = run(FULL), run({})
    oracle.assert_same_weights(weights, expected[0], 1e-6)
    assert (losses, weighting) == (pytest.approx(expected[1], abs=1e-5), expected[2])


@case(2, llama=("llama",), gpt2=("gpt2",), mixtral=("mixtral",))
def full_sharding_gathers_in_the_runs_precision_and_keeps_no_copies(family):
    runtime = Runtime(precision="bf16", **FULL)
    model, batch, saved = runtime.prepare(CAUSAL.model(family)), collate(CAUSAL.rows(1, longest=3)), []
    with sent_by(gloo_shards._DirectAllGather) as exact, torch.no_grad():
        model(**batch)
    keeping = torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each)
    with sent_by(gloo_shards._DirectAllGather) as rounded, runtime.autocast(), keeping:
        loss = model(**batch).loss
    shares = [ours.nbytes / theirs.nbytes for ours, theirs in zip(rounded, exact, strict=True)]
    assert shares == pytest.approx([1, 0.5, 0.5], abs=0.05), "the embeddings and the head, then each block"
    # The largest of a block's activations has 3 x 48 elements.
    held = {tuple(each.shape) for each in saved if each.numel() >= 16 * 16 and each.untyped_storage().nbytes()}
    assert held <= {(16, 48)}, "only the head is cast"
    runtime.backward(loss)


@case(2)
def a_fully_sharded_model_is_freed_with_its_trainer():
    trainer = build(CAUSAL.model("llama"), extended(**FULL), CAUSAL.rows(8))
    trainer.train()
    block = weakref.ref(trainer.model.model.layers[0])
    del trainer
    gc.collect()
    assert block() is None


@case(2)
def full_sharding_lets_a_block_turn_autocast_off():
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.wide, self.router = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)

        def forward(self, hidden):
            hidden = self.wide(hidden)
            with torch.autocast("cpu", enabled=False):
                return self.router(hidden.float())

    def trained(layout):
        torch.manual_seed(0)
        runtime, model = Runtime(precision="bf16", **layout), torch.nn.Sequential(Block(), Block())
        model = runtime.prepare(model.bfloat16().float())  # So that gathering in bf16 rounds nothing.
        with runtime.autocast():
            output = model(torch.ones(2, 4))
        runtime.backward(output.sum())
        runtime.step(torch.optim.SGD(model.parameters(), 0.1))
        return output.detach(), list(full_weights(model).values())

    (output, weights), expected = trained(FULL), trained({})
    torch.testing.assert_close(output, expected[0])
    torch.testing.assert_close(weights, expected[1], rtol=0, atol=2e-3)


@case(2)
def full_sharding_lets_a_pass_in_fp32_come_before_backward():
    runtime, batch = Runtime(precision="bf16", **FULL), collate(CAUSAL.rows(2))
    model, expected = runtime.prepare(CAUSAL.model("llama")), CAUSAL.model("llama")
    with runtime.autocast():
        losses = [each(**batch).loss for each in (model, expected)]
    with torch.no_grad():
        assert torch.equal(model(**batch).logits, expected(**batch).logits)
    sum(losses).backward()
    for ours, theirs in zip(model.parameters(), expected.parameters(), strict=True):
        assert torch.equal(ours.grad.full_tensor(), theirs.grad)


@case(2)
def full_sharding_lets_one_loss_have_passes_in_two_precisions():
    runtime, batch = Runtime(precision="bf16", **FULL), collate(CAUSAL.rows(2))
    torch.manual_seed(0)
    expected = peft.get_peft_model(CAUSAL.model("llama"), peft.LoraConfig(init_lora_weights=False))
    model = runtime.prepare(copy.deepcopy(expected))
    for each in (model, expected):
        with runtime.autocast():
            rounded = each(**batch).loss
        (rounded + each(**batch).loss).backward()
    for ours, theirs in zip(model.parameters(), expected.parameters(), strict=True):
        if theirs.requires_grad:
            torch.testing.assert_close(ours.grad.full_tensor(), theirs.grad, rtol=1e-5, atol=1e-8)


@case(2, first=(0,), last=(-1,))
def full_sharding_refuses_a_block_that_one_rank_drops(dropped):
    config = transformers.OPTConfig(
        vocab_size=48, hidden_size=16, ffn_dim=24, num_hidden_layers=2, num_attention_heads=4, layerdrop=0.5
    )
    model, batch = Runtime(**FULL).prepare(transformers.OPTForCausalLM(config).train()), collate(CAUSAL.rows(2))
    draws = [1.0, 1.0]
    with mock.patch("torch.rand", side_effect=draws):
        model(**batch).loss.backward()
    draws[dropped] = float(RANK)
    with mock.patch("torch.rand", side_effect=draws), pytest.raises(AnychipError, match="ran different blocks"):
        model(**batch)


@case(2)
def full_sharding_reduces_half_precision_weights_gradients_in_fp32():
    with sent_by(gloo_shards._DirectReduceScatter) as sent:
        build(CAUSAL.model("llama").bfloat16(), extended(**FULL), CAUSAL.rows(8)).train()
    assert {each.dtype for each in sent} == {torch.float32}


@case(2, plain=("llama", {}), recomputing=("gpt2", RECOMPUTING), exhaustive=["plain"])
def full_sharding_compiles_one_graph_for_all_blocks(family, settings):
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    rows = [{"input_ids": ids, "labels": ids} for ids in torch.arange(48).view(8, 6).tolist()]
    model, expected = (CAUSAL.model(family, use_cache=False) for _ in range(2))
    args = extended(**FULL, **settings, torch_compile=True, per_device_train_batch_size=2, eval_strategy="steps")
    trainer, compile = build(model, args, rows, eval_dataset=rows), torch.compile
    torch.compiler.reset()
    with mock.patch("torch.compile", lambda module, **_: compile(module, backend=counting, fullgraph=True)):
        trainer.train()
    assert (len(graphs), trainer.plan["compiled blocks"].value) == (1, 2)
    assert logged(trainer) == pytest.approx(oracle.train(expected, rows, 4), abs=1e-5)
    oracle.assert_same_weights(full_weights(model), expected)


@case(2)
def full_sharding_trains_an_embedding_with_sparse_gradients():
    model, expected, rows = CAUSAL.model("llama"), CAUSAL.model("llama"), CAUSAL.rows(8)
    model.model.embed_tokens.sparse = True
    build(model, extended(per_device_train_batch_size=2, **FULL), rows).train()
    oracle.train(expected, rows, 4)
    torch.testing.assert_close(full_weights(model), full_weights(expected))
