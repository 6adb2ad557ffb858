"""Context parallel computes what one process would, or refuses the model."""

import copy
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from anychip import AnychipError, Runtime, load_model
from anychip.layout.placing import sharding_record
from distributed import CONTEXT, FULL, SIZE, TENSOR, ZERO, communication, kernels, layouts, loading, verification, xla
from distributed.cases import case
from distributed.layouts import STEP, matches_the_oracle, saved
from support import architectures, oracle
from support.tasks import CAUSAL, CLASSIFY, COMPLETE, TAG, TRANSLATE, VOCABULARY, collate
from support.trainers import build, extended, logged, plain

FAMILIES = ("llama", "gpt2", "gemma2", "mistral")
PAIRS = {"data": {}, "zero": ZERO, "full": FULL}


def model_of(task, family, **changes):
    eager = {"attn_implementation": "eager"} if family == "gemma2" else {}  # Only that caps its scores.
    return task.model(family, **eager | changes)


@case(2, llama=({}, COMPLETE, "llama"), gpt2=(ZERO, COMPLETE, "gpt2"), mistral=(FULL, CLASSIFY, "mistral"))
@case(4, exhaustive=True, gemma2_tensor=(TENSOR, COMPLETE, "gemma2"))
@case(
    2,
    4,
    exhaustive=True,
    **{
        f"{family}-{task.head}-{name}": (layout, task, family)
        for family in FAMILIES
        for task in (COMPLETE, CLASSIFY)
        for name, layout in PAIRS.items()
    },
)
@case(4, exhaustive=True, **{f"{f}-{t.head}-tensor": (TENSOR, t, f) for f in FAMILIES for t in (COMPLETE, CLASSIFY)})
def context_parallel(layout, task, family):
    trainer = matches_the_oracle(CONTEXT | layout, task, family, count=20)
    assert trainer.plan["blocks with sharded positions"].value == 2
    assert "anychip" not in Path("model/config.json").read_text()


def sharded(model):
    """The model over all ranks, and a copy for one process."""
    expected, runtime = copy.deepcopy(model), Runtime(context_parallel_size=SIZE)
    return runtime.prepare(model), expected, runtime


def assert_same_gradients(model, expected, runtime, tolerance=1e-5):
    for (name, weight), wanted in zip(model.named_parameters(), expected.parameters(), strict=True):
        assert (weight.grad is None) == (wanted.grad is None), name
        if weight.grad is not None:
            mean = runtime.collectives.all_reduce(weight.grad, "mean")
            torch.testing.assert_close(mean, wanted.grad, rtol=tolerance, atol=tolerance, msg=name)
    model.zero_grad()
    expected.zero_grad()


def tensors_of(output):
    return {name: value for name, value in output.items() if not isinstance(value, transformers.Cache)}


def assert_as_one_process(model, *batches):
    """Compare all outputs and gradients, and then the loss alone."""
    model, expected, runtime = sharded(model)
    for batch in batches:
        for loss_only in (False, True):
            wanted = expected(**batch)
            with sharding_record(model).sharding.loss_only() if loss_only else torch.enable_grad():
                found = model(**batch)
            compared = (found.loss, wanted.loss) if loss_only else (tensors_of(found), tensors_of(wanted))
            torch.testing.assert_close(*compared, rtol=1e-5, atol=1e-5)
            found.loss.backward()
            wanted.loss.backward()
            assert_same_gradients(model, expected, runtime)


def text(length, rows=2, **more):
    ids = torch.randint(3, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(length))
    return {"input_ids": ids, "labels": ids, **more}


def packed(*lengths):
    rows = [{"input_ids": text(length)["input_ids"][0].tolist()} for length in lengths]
    return {**transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(rows), "use_cache": False}


def unusual_batches():
    padded, ids = collate(COMPLETE.rows(3)), text(9)["input_ids"]
    yield from (text(length) for length in (2, 3, 4, 16))  # As long as the examples, a head's width and the states'.
    yield padded
    yield {name: values.flip(1) for name, values in padded.items()}
    yield packed(3, 7, 1, 4)
    yield text(9, labels=ids.masked_fill(torch.arange(9) > 2, -100))  # Only the first rank has labels.
    yield text(9, shift_labels=ids.flip(1), num_items_in_batch=torch.tensor(31))
    yield text(9, input_ids=None, inputs_embeds=torch.linspace(-1, 1, 2 * 9 * 16).view(2, 9, 16).mul(9).sin())
    yield text(9, output_hidden_states=True)
    yield text(9, logits_to_keep=3, labels=ids[:, -3:])


@case(2, gemma2=("gemma2",))
@case(2, 4, exhaustive=True, llama=("llama",), gpt2=("gpt2",), mistral=("mistral",))
def context_parallel_takes_any_batch(family):
    assert_as_one_process(model_of(CAUSAL, family), *unusual_batches())


@case(2, exhaustive=True)
def context_parallel_with_other_heads():
    assert_as_one_process(TAG.model("llama", classifier_dropout=0.0), collate(TAG.rows(3)))
    assert_as_one_process(CLASSIFY.model("gpt2"), text(1, labels=torch.tensor([0, 2])), collate(CLASSIFY.rows(3)))


@case(2, 4)
def context_parallel_divides_any_number_of_heads():
    for heads, key_value_heads in ((1, 1), (3, 3), (4, 1), (6, 3), (9, 3)):
        sizes = {"hidden_size": 4 * heads, "num_attention_heads": heads, "num_key_value_heads": key_value_heads}
        mask = torch.rand(2, heads, 7, 7, generator=torch.Generator().manual_seed(0))
        assert_as_one_process(CAUSAL.model("llama", **sizes), text(7), text(7, attention_mask=mask))


@case(2)
def context_parallel_with_rope_that_goes_by_the_longest_position():
    rope = {"max_position_embeddings": 8, "rope_scaling": {"rope_type": "dynamic", "factor": 4.0}}
    assert_as_one_process(CAUSAL.model("llama", **rope), text(15), text(5))


@case(2, sinks=("gpt_oss",))
@case(2, exhaustive=True, router=("mixtral",))
def context_parallel_with_experts(family):
    model = architectures.tiny_model("CausalLM", family)
    model.router_aux_loss_coef = 1.0
    for name, weight in model.named_parameters():
        if "sinks" in name:
            weight.data = torch.tensor([-2.0, 2.0])
    batch = architectures.collate(architectures.examples("CausalLM", model, [41, 30]))
    assert_as_one_process(model, {**batch, "output_router_logits": True})


@case(2)
def context_parallel_holds_only_its_own_positions():
    model, _, _ = sharded(CAUSAL.model("mistral"))
    lengths = []
    for module in (*model.model.layers, model.model.norm, model.lm_head):
        module.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    with sharding_record(model).sharding.loss_only():
        assert model(**text(11)).logits is None
        assert model(**text(11), return_dict=False)[1] is None
    assert lengths == [6] * 8


@case(2)
def context_parallel_gives_a_kernel_the_full_sequence():
    """Flash attention finds packed examples in these keywords. A stand-in sees what it would be given."""
    kernel, batch = mock.Mock(side_effect=transformers.AttentionInterface()["sdpa"]), packed(3, 2, 4)
    with mock.patch.dict(transformers.AttentionInterface._global_mapping, stand_in=kernel):
        model, _, _ = sharded(CAUSAL.model("mistral", attn_implementation="stand_in"))
        model(**batch)
    (layer, query, key, *_), given = kernel.call_args
    assert (layer.config._attn_implementation, query.shape, key.shape) == ("stand_in", (1, 2, 9, 4), (1, 1, 9, 4))
    assert given["sliding_window"] == 4
    for name in ("position_ids", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q"):
        torch.testing.assert_close(given[name], batch[name])


@case(2, reentrant=(True,), non_reentrant=(False,))
def context_parallel_recomputes_each_pass_with_its_own_length(reentrant):
    model, expected, runtime = sharded(CAUSAL.model("mistral"))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for each in (model, expected):
        for loss in [each(**batch).loss for batch in (text(7), packed(5, 3), text(8))]:
            loss.backward()
    assert_same_gradients(model, expected, runtime)


@case(2)
def context_parallel_refuses_a_checkpoint_that_it_cannot_follow():
    model, _, _ = sharded(CAUSAL.model("llama"))
    block = model.model.layers[1]
    block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    with pytest.raises(AnychipError, match="Use gradient_checkpointing=True"):
        model(**text(7)).loss.backward()


@case(2, exhaustive=True)
def context_parallel_in_bf16():
    model, expected, runtime = sharded(CAUSAL.model("mistral").bfloat16())
    for each in (model, expected):
        each(**text(11)).loss.backward()
    assert_same_gradients(model, expected, runtime, 0.02)
    rows = CAUSAL.rows(14)
    trainer = build(CAUSAL.model("mistral"), extended(**STEP, **CONTEXT, bf16=True), rows)
    trainer.train()
    assert logged(trainer) == pytest.approx(oracle.train(CAUSAL.model("mistral"), rows, 14), abs=0.02)


@case(2)
def context_parallel_generates():
    model, expected, _ = sharded(CAUSAL.model("mistral").eval())
    prompt = text(5)["input_ids"]
    for settings in ({}, {"use_cache": False}):
        found, wanted = (each.generate(prompt, max_new_tokens=3, **settings) for each in (model, expected))
        assert found.tolist() == wanted.tolist()
    cache = next(value for value in model(prompt).values() if isinstance(value, transformers.Cache))
    with pytest.raises(AnychipError, match="This cache is empty"):
        model(prompt[:, :1], None, None, cache)


def summed(outputs, labels, num_items_in_batch):
    scores = outputs.logits[:, :-1].transpose(1, 2)
    return functional.cross_entropy(scores, labels[:, 1:], reduction="sum") / num_items_in_batch


def smoothed(model, batch):
    scores = model(**batch).logits[:, :-1].transpose(1, 2)
    return functional.cross_entropy(scores, batch["labels"][:, 1:], label_smoothing=0.2)


@case(2, function=({}, {"compute_loss_func": summed}, oracle.own_loss))
@case(2, exhaustive=True, smoothing=({"label_smoothing_factor": 0.2}, {}, smoothed))
def context_parallel_with_another_loss(settings, keywords, loss_of):
    # Releases of transformers differ on whether `num_items_in_batch` counts the first label.
    rows = [{**row, "labels": [-100, *row["labels"][1:]]} for row in COMPLETE.rows(20)]
    expected = COMPLETE.model("llama")
    trainer = build(COMPLETE.model("llama"), extended(**STEP, **CONTEXT, **settings), rows, **keywords)
    trainer.train()
    oracle.train(expected, rows, 14, loss_of=loss_of)
    oracle.assert_same_weights(saved(trainer, expected), expected)


@case(2, verification=(verification.a_checked_run_matches_the_oracle,), loop=(communication.hand_written_loop,))
@case(
    2,
    exhaustive=True,
    lora=(partial(layouts.lora, "llama", "all-linear"),),
    checkpointing=(layouts.activation_checkpointing,),
    resuming=(layouts.resuming_is_exact_and_works_in_other_layouts,),
    kernels=(kernels.an_add_ons_kernels_are_verified_and_match_the_oracle,),
    master_weights=(lambda layout: kernels.master_weights_are_sharded_saved_and_resumed_anywhere(layout | ZERO),),
    checked_loop=(verification.a_checked_hand_written_loop_matches_the_oracle,),
)
def context_parallel_with(shared_case):
    shared_case(CONTEXT)


@case(2, exhaustive=True)
def context_parallel_on_a_model_that_is_not_yet_read():
    rows, expected = CAUSAL.rows(14), CAUSAL.model("gpt2")
    loading.store(expected)
    trainer = build(load_model(loading.CAUSAL_LM, "base"), extended(**STEP, **CONTEXT, **FULL), rows)
    trainer.train()
    oracle.train(expected, rows, 14)
    oracle.assert_same_weights(saved(trainer, expected), expected)


@case("xla", exhaustive=True, staged=(nullcontext,), own=(xla.as_on_an_accelerator,))
def context_parallel_on_xla(transport):
    def model():
        return COMPLETE.model("mistral", num_hidden_layers=1)

    rows, expected = COMPLETE.rows(8), model()
    trainer = build(model(), plain(), rows, runtime=Runtime(**CONTEXT))
    with transport(trainer.runtime):
        trainer.train()
    assert trainer.model.device.type == "xla"
    assert logged(trainer) == pytest.approx(oracle.train(expected, rows, 4), abs=1e-4)
    assert trainer.evaluate(rows[:4])["eval_loss"] == pytest.approx(oracle.evaluate(expected, rows[:4]), abs=1e-4)
    oracle.assert_same_weights(saved(trainer, expected), expected, 1e-4)


@case("xla")
def context_parallel_records_one_graph_on_all_ranks():
    """XLA's own collectives are recorded, and the graph is never run, since the CPU device cannot."""
    from torch_xla import _XLAC

    runtime = Runtime(**CONTEXT)
    model = runtime.prepare(CAUSAL.model("mistral", num_hidden_layers=1, attn_implementation="eager"))
    batch = {name: values.to(runtime.device) for name, values in text(7).items()}
    runtime.backend.end_step()
    with mock.patch.object(runtime.collectives, "_staged", False), sharding_record(model).sharding.loss_only():
        (loss := model(**batch).loss).backward()
    graph = _XLAC._get_xla_tensors_hlo([loss, *(weight.grad for weight in model.parameters())])
    _XLAC._clear_pending_irs(str(runtime.device))
    assert [graph.count(f" {name}(") for name in ("all-to-all", "all-gather", "reduce-scatter")] == [8, 1, 1]
    assert len(set(runtime.collectives.all_gather_object(graph))) == 1


@case(2, exhaustive=True)
def context_parallel_compiled():
    matches_the_oracle(CONTEXT, CAUSAL, "mistral", count=14, torch_compile_backend="aot_eager")


class Mixer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.scale = function, nn.Parameter(torch.zeros(16))  # Zero, as a new layer often starts.

    def forward(self, states):
        return self.function(states) * self.scale


def with_capacity(states):
    """An expert that takes only the first half of the tokens."""
    return functional.pad(states[:, : states.shape[1] // 2], (0, 0, 0, -(-states.shape[1] // 2)))


MIXERS = {
    "shift": lambda states: states.roll(1, 1),
    "pooling": lambda states: states - states.mean(1, keepdim=True),
    "convolution": lambda states: functional.conv1d(states.mT, torch.ones(16, 16, 3), padding=1).mT,
    "capacity": with_capacity,
    "large capacity": lambda states: states * (torch.ones_like(states).cumsum(1) < 4096),
    "own positions": lambda states: states * (1 + torch.arange(states.shape[1]) // 8192).unsqueeze(-1),
}


@case(2)
def context_parallel_refuses_layers_that_mix_positions():
    runtime = Runtime(**CONTEXT)
    for function in MIXERS.values():
        model = CAUSAL.model("llama").bfloat16()
        model.model.layers[1].mlp = Mixer(function)
        with pytest.raises(AnychipError, match=r"model.layers.1.mlp \(Mixer\) (mixes|counts) .* Use tensor_parallel"):
            runtime.prepare(model)
    for family, layer in {"mamba": "layers.0.mixer", "bloom": "h.0.self_attention"}.items():
        with pytest.raises(AnychipError, match=f"cannot shard .*{layer} "):
            runtime.prepare(architectures.tiny_model("CausalLM", family))
    activated = peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[3])
    for reason, model in {
        "cross-attention": TRANSLATE.model("t5"),
        "needs a decoder": nn.Linear(2, 2),
        "activated LoRA": peft.get_peft_model(CAUSAL.model("llama"), activated),
    }.items():
        with pytest.raises(AnychipError, match=reason):
            runtime.prepare(model)


@case(2)
def context_parallels_probe_leaves_no_trace():
    runtime, model = Runtime(**CONTEXT), CAUSAL.model("llama")
    model.model.layers[1].mlp = Mixer(lambda states: states + 0 * torch.rand(()))
    model.model.layers[0].register_forward_hook(hook := mock.Mock())
    before = torch.get_rng_state()
    runtime.prepare(model)
    assert torch.equal(torch.get_rng_state(), before)
    assert model.training
    assert model.config._attn_implementation == "sdpa"
    hook.assert_not_called()
