"""Tensor parallel by vocabulary, beyond the key-value heads, and with sequence parallel."""

import copy
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from unittest import mock

import peft
import pytest
import torch
import transformers
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from anychip import AnychipError, AnychipWarning, Runtime, hookimpl, load_model, portable, register
from anychip.checks import probe
from anychip.layout.placing import sharding_record
from anychip.portable.torch_collectives import TorchCollectives
from distributed import FULL, SEQUENCE, SIZE, TENSOR, ZERO
from distributed.cases import case
from distributed.layouts import STEP, local_size, matches_the_oracle, saved
from distributed.loading import CAUSAL_LM, counting_reads, store, trains_as
from support import oracle
from support.plugins import register_backend
from support.tasks import CAUSAL, CLASSIFY, COMPLETE, MASKED, VOCABULARY, collate
from support.trainers import ADAMW, build, extended, logged, plain

SLICES, NO_VOCABULARY = {"backend": "slices"}, {"backend": "no-vocabulary"}
#: No number of ranks divides this vocabulary, and there is one key-value head for all of them.
ODD = {"vocab_size": VOCABULARY + 1}
ONE_HEAD = {"num_key_value_heads": 1}
BOTH = {"dtensor": ({},), "slices": (SLICES,)}
BATCH = collate(COMPLETE.rows(3, seed=3, longest=9))


@cache
def register_backends():
    """The implementation that XLA devices use, here on the CPU; and that with `shard_vocabulary` off."""
    sliced = portable.tensor_parallel_offer()

    def without_vocabulary(context):
        return sliced.create(replace(context, request=replace(context.request, shard_vocabulary=False)))

    offers = {"slices": sliced, "no-vocabulary": replace(sliced, create=without_vocabulary)}

    class Plugin:
        @hookimpl
        def anychip_model_parallel(self, backend):
            return [offers[backend.name]] if backend.name in offers else []

        @hookimpl
        def anychip_collectives(self, backend):
            return [portable.collectives_offer("gloo")] if backend.name in offers else []

        @hookimpl
        def anychip_zero_1(self, backend):
            return [portable.zero_1_offer()] if backend.name in offers else []

    register(Plugin, "slices")
    for name in offers:
        register_backend(name, priority=-5)


def changed(task, **settings):
    return replace(task, settings=(*task.settings, *settings.items()))


def sharded(model, layout):
    register_backends()
    runtime = Runtime(**layout)
    runtime.prepare(model)
    return model, sharding_record(model).sharding, runtime.plan


def assert_one_pass_is_unchanged(model, layout, batch=BATCH, loss_only=True, tolerance=1e-5, loss_of=oracle.own_loss):
    """Compare the loss and each gradient with an unsharded copy's. Returns what `sharded` does."""
    expected = copy.deepcopy(model)
    model, sharding, plan = sharded(model, layout)
    with sharding.loss_only() if loss_only else torch.enable_grad():
        losses = [loss_of(each, batch) for each in (model, expected)]
        sum(losses).backward()
    sharding.finish_gradients(model)
    torch.testing.assert_close(*losses, rtol=0, atol=tolerance)
    found = {name: sharding.gather(name, each.grad) for name, each in model.named_parameters() if each.grad is not None}
    wanted = {name: each.grad for name, each in expected.named_parameters() if each.grad is not None}
    oracle.assert_same_weights(found, wanted, tolerance)
    return model, sharding, plan


def trained(layout, family, changes, task=COMPLETE, **settings):
    register_backends()
    task = changed(task, **changes)
    trainer = matches_the_oracle(layout, task, family, count=20, **settings)
    assert local_size(trainer.model.parameters()) <= 0.6 * task.model(family).num_parameters()
    assert "sequence_parallel" not in layout or trainer.plan["sequence shards"].value > 1
    return trainer


WIDER = {"n_embd": 32, "n_positions": 16}


@case(
    2, llama=(SEQUENCE, "llama", ODD | ONE_HEAD | {"intermediate_size": 64}), gemma2=(SEQUENCE | SLICES, "gemma2", ODD)
)
@case(4, exhaustive=True, gpt2_and_full=(SEQUENCE | FULL, "gpt2", ODD | WIDER))
@case(4, four_ranks=(SEQUENCE | {"tensor_parallel_size": 4}, "mistral", ODD))
def trains_by_vocabulary_and_sequence(layout, family, changes):
    model = trained(layout, family, changes).model
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == model.config.tie_word_embeddings


FAMILIES = {"llama": ONE_HEAD | {"intermediate_size": 64}, "gpt2": WIDER, "gemma2": {}, "mistral": {}}
ALONE = {"tensor": TENSOR, "sequence": SEQUENCE, "slices": TENSOR | SLICES, "sequence+slices": SEQUENCE | SLICES}
WITH_DATA = {"data": SEQUENCE, "zero": SEQUENCE | ZERO, "slices+zero": SEQUENCE | SLICES | ZERO}
WITH_DATA |= {"tensor+full": TENSOR | FULL, "sequence+full": SEQUENCE | FULL}


def for_each_family(layouts):
    return {f"{family}-{name}": (layout, family) for family in FAMILIES for name, layout in layouts.items()}


@case(2, exhaustive=True, **for_each_family(ALONE))
@case(4, exhaustive=True, **for_each_family(WITH_DATA))
def every_family_by_vocabulary(layout, family):
    trained(layout, family, ODD | FAMILIES[family])


SIX_HEADS = {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 24, "attention_bias": True}


@case(2, exhaustive=True, three_heads=(TENSOR, SIX_HEADS), more_than_needed=(SEQUENCE | {"kv_size_multiplier": 2}, {}))
@case(4, exhaustive=True, full=(TENSOR | FULL, SIX_HEADS), slices=({"tensor_parallel_size": 4} | SLICES, {}))
def copies_of_key_value_heads_count_once_in_the_norm(layout, changes):
    register_backends()
    task = changed(CAUSAL, **changes)
    trainer = matches_the_oracle(layout, task, "qwen3" if changes else "llama", count=14)
    expected = task.model("qwen3" if changes else "llama")
    oracle.own_loss(expected, collate(task.rows(14))).backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in expected.parameters()])
    assert logged(trainer, "grad_norm") == [pytest.approx(norm.item(), rel=1e-5)]
    assert trainer.plan["key-value copies"].value == 2


@case(2)
def a_multiplier_that_cannot_work_gives_way_with_a_warning():
    """A released script may give one, which was ignored then."""
    for family, multiplier, message in (
        ("llama", 4, "2 x 4 = 8 key-value heads.*4 % 8 = 4"),
        ("gpt2", 2, "GPT2LMHeadModel has none"),
    ):
        with pytest.warns(AnychipWarning, match=message):
            *_, plan = sharded(CAUSAL.model(family), TENSOR | {"kv_size_multiplier": multiplier})
        assert "key-value copies" not in plan


@case(2, exhaustive=True, **BOTH)
def checkpoints_of_copied_heads_and_padded_vocabularies_resume_anywhere(how):
    settings = {**STEP, **ADAMW, "adam_epsilon": 1e-3, "weight_decay": 0.1, "save_strategy": "steps", "save_steps": 1}

    def run(name, layout, resume=None):
        model = CAUSAL.model("gemma2", **ODD, **ONE_HEAD)
        build(model, extended(**settings, **layout, output_dir=name), CAUSAL.rows(30)).train(resume)
        return type(model).from_pretrained(f"{name}/checkpoint-3")

    register_backends()
    expected = run("plain", {})
    oracle.assert_same_weights(run("sharded", SEQUENCE | how, "plain/checkpoint-1"), expected)
    oracle.assert_same_weights(run("back", {}, "sharded/checkpoint-2"), expected)


@case(2, exhaustive=True, **BOTH)
def only_a_ranks_tokens_and_heads_are_read(how):
    register_backends()
    store(CAUSAL.model("llama", **ODD, **ONE_HEAD))
    with counting_reads() as counts:
        model = load_model(CAUSAL_LM, "base")
        trains_as(model, CAUSAL_LM.from_pretrained("base"), SEQUENCE | how)
    assert sum(counts) <= local_size(model.parameters())


@case(2, exhaustive=True, **BOTH)
@mock.patch.object(probe, "_LARGE_MODEL", 0)
def sequence_parallel_is_probed_on_a_slice_and_verified(how):
    changes = ODD | ONE_HEAD | {"num_hidden_layers": 4, "intermediate_size": 64}
    assert trained(SEQUENCE | how, "llama", changes, verify=True).plan["verification"].value == "passed"


@case(2, exhaustive=True, tensor=(TENSOR,), sequence=(SEQUENCE,), slices=(TENSOR | SLICES,))
@case(4, exhaustive=True, full=(SEQUENCE | FULL,))
def a_sharded_vocabulary_under_torch_compile(layout):
    torch.compiler.reset()
    trained(layout, "gemma2", ODD | ONE_HEAD | {"intermediate_size": 64}, torch_compile_backend="aot_eager")


class Shapes(TorchDispatchMode):
    """Notes the last dimension of every floating-point tensor that has a row for each position."""

    def __init__(self):
        super().__init__()
        self.widths = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and result.ndim > 1 and result[..., :1].numel() == BATCH["labels"].numel():
            self.widths.add(result.shape[-1])
        return result


@case(2, **BOTH)
def logits_are_gathered_only_if_they_are_read(how):
    expected = CAUSAL.model("gemma2", **ODD)
    model, sharding, _ = sharded(copy.deepcopy(expected), TENSOR | how)
    shifted = BATCH["input_ids"].roll(2, 1)
    for more in ({}, {"num_items_in_batch": 7}, {"shift_labels": shifted, "ignore_index": int(shifted[0, 0])}):
        with sharding.loss_only(), Shapes() as shapes:
            output = model(**BATCH, **more)
            output.loss.backward()
        assert output.logits is None and 25 in shapes.widths and max(shapes.widths) < 49
        torch.testing.assert_close(output.loss, expected(**BATCH, **more).loss)
    torch.testing.assert_close(model(**BATCH).logits, expected(**BATCH).logits)
    for each in (model, expected):
        each.loss_function = lambda logits, *_, **__: logits.amax() * isinstance(logits, torch.Tensor)
    with sharding.loss_only():
        torch.testing.assert_close(model(**BATCH).loss, expected(**BATCH).loss)
    with pytest.raises(IndexError):
        model(torch.tensor([[3, 49]]))


@case(2, **BOTH)
def padding_tokens_biases_and_other_heads(how):
    """The padding token is in the second shard, and is attended to."""
    batch = BATCH | {"input_ids": BATCH["input_ids"].masked_fill(BATCH["input_ids"] < 12, 40)}
    llama, bert = CAUSAL.model("llama", **ODD, pad_token_id=40), MASKED.model("bert", **ODD, num_hidden_layers=1)
    llama.lm_head.bias = torch.nn.Parameter(torch.linspace(-1, 1, 49))
    for model in (llama, bert):
        assert assert_one_pass_is_unchanged(model, SEQUENCE | how, batch)[2]["vocabulary shards"].value == 2
    classes = collate(CLASSIFY.rows(3))
    assert_one_pass_is_unchanged(CLASSIFY.model("llama"), SEQUENCE | how, classes)


@case(2, **BOTH)
def code_that_reads_the_head_gets_its_full_weight(how):
    class Chunked(transformers.GPT2LMHeadModel):
        def forward(self, input_ids, attention_mask, labels):
            logits = functional.linear(self.transformer(input_ids)[0], self.lm_head.weight)
            return {"loss": functional.cross_entropy(logits.transpose(1, 2), labels)}

    torch.manual_seed(0)
    assert_one_pass_is_unchanged(Chunked(CAUSAL.model("gpt2", **ODD).config).eval(), TENSOR | how)


@case(2)
def the_vocabulary_can_stay_unsharded():
    own_plan = {"tensor_parallel_plan": {"mlp.gate_proj": "colwise", "mlp.up_proj": "colwise", "down_proj": "rowwise"}}
    for layout in (SEQUENCE | NO_VOCABULARY, SEQUENCE | SLICES | own_plan):
        model, *_ = assert_one_pass_is_unchanged(CAUSAL.model("llama"), layout)
        assert len(model.lm_head.weight) == len(model.model.embed_tokens.weight) == VOCABULARY


def adapted(family, **settings):
    torch.manual_seed(0)
    model = CAUSAL.model(family, **({} if family == "gpt2" else ONE_HEAD))
    model.resize_token_embeddings(VOCABULARY + 3, mean_resizing=False)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False, task_type="CAUSAL_LM", **settings))


ADAPTERS = {
    "on_the_ends": ("gemma2", {"target_modules": ["embed_tokens", "lm_head", "k_proj", "o_proj", "down_proj"]}),
    "saved_ends": ("llama", {"target_modules": "all-linear", "modules_to_save": ["embed_tokens", "lm_head"]}),
    "trained_tokens": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "trainable_token_indices": [5, 49]}),
}


@case(2)
def recomputing_an_adapted_block_leaves_no_collective_holding_its_result():
    pending = torch._C._distributed_c10d._get_work_registry_size
    model, before = adapted("llama", target_modules="all-linear"), pending()
    build(model, extended(**TENSOR, speedups=False, gradient_checkpointing=True), COMPLETE.rows(4)).train()
    assert pending() == before


@case(2, **BOTH)
def adapters_on_a_sharded_vocabulary(how):
    for family, settings in ADAPTERS.values():
        assert_one_pass_is_unchanged(adapted(family, **settings), SEQUENCE | how)


@case(2, exhaustive=True, **{name: (*each, {}) for name, each in ADAPTERS.items()})
@case(2, exhaustive=True, slices=(*ADAPTERS["on_the_ends"], SLICES))
@case(4, exhaustive=True, full=(*ADAPTERS["saved_ends"], FULL))
def adapters_on_a_sharded_vocabulary_are_saved_and_resumed(family, settings, how):
    register_backends()
    rows, expected = CAUSAL.rows(20), adapted(family, **settings)
    oracle.train(expected, rows, 14)
    arguments = {**STEP, **SEQUENCE, **how, "save_strategy": "steps", "save_steps": 1}
    for resume in (None, "out/checkpoint-1"):
        build(adapted(family, **settings), extended(**arguments), rows).train(resume)
        reloaded = adapted(family, **settings)
        reloaded.load_adapter("out/checkpoint-2", "default")
        oracle.assert_same_weights(reloaded, expected)


@case(2, **BOTH)
def sequence_parallel_at_any_length_and_in_generation(how):
    expected = CAUSAL.model("mistral", **ODD, **ONE_HEAD)
    model, *_ = sharded(copy.deepcopy(expected), SEQUENCE | how)
    for length in (1, 2, 3, 5):
        ids = BATCH["input_ids"][:, :length]
        outputs = [each(ids, output_hidden_states=True, use_cache=False) for each in (model, expected)]
        torch.testing.assert_close(*map(dict, outputs))
    assert torch.equal(*(each.generate(ids[:1], max_new_tokens=4) for each in (model, expected)))


@case(2, reentrant=(True,), not_reentrant=(False,))
def passes_of_several_lengths_wait_to_be_recomputed(reentrant):
    def two_passes(model, batch):
        return sum(
            oracle.own_loss(model, {key: each[:, :end].clone() for key, each in batch.items()}) for end in (5, 6, 3)
        )

    for model in (CAUSAL.model("gpt2"), CAUSAL.model("mixtral"), MASKED.model("bert")):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        assert_one_pass_is_unchanged(model, SEQUENCE, collate(CAUSAL.rows(3)), loss_of=two_passes)


@case(2)
def sequence_parallel_draws_the_dropout_masks_of_tensor_parallel():
    losses = []
    for layout in (TENSOR, SEQUENCE):
        model, *_ = sharded(CAUSAL.model("gpt2", dropout=0.3), layout)
        torch.manual_seed(0)
        losses.append(model(**BATCH).loss.item())
    assert losses[1] == pytest.approx(losses[0], abs=1e-5) != model.eval()(**BATCH).loss.item()


@case(2)
def sequence_parallel_under_autocast():
    def in_bf16(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return oracle.own_loss(model, batch)

    assert_one_pass_is_unchanged(CAUSAL.model("llama"), SEQUENCE, tolerance=0.03, loss_of=in_bf16)


@contextmanager
def counting_elements():
    """Yields the elements that a ring of two sends, and the bytes that are kept for backward."""
    totals, kept = {"sent": 0}, {}

    def counted(collective, share, group, tensor, *args):
        totals["sent"] += tensor.numel() * share
        return collective(group, tensor, *args)

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    shares = {"all_reduce": 1, "reduce_scatter": 0.5, "all_gather_even": 1}
    spies = {name: partial(counted, getattr(TorchCollectives, name), share) for name, share in shares.items()}
    methods = {name: lambda *args, spy=spy: spy(*args) for name, spy in spies.items()}
    with mock.patch.multiple(TorchCollectives, **methods), torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        yield totals
    totals["kept"] = sum(tensor.untyped_storage().nbytes() for tensor in kept.values())


@case(2)
def sequence_parallel_keeps_less_and_sends_no_more():
    ids, totals = torch.arange(256).view(4, 64) % VOCABULARY, []
    for layout in (TENSOR, SEQUENCE):
        model, sharding, _ = sharded(CAUSAL.model("llama", num_hidden_layers=4), layout | SLICES)
        with sharding.loss_only(), counting_elements() as counts:
            model(ids, labels=ids).loss.backward()
        totals.append(counts)
    assert totals[1]["kept"] < 0.9 * totals[0]["kept"] and totals[1]["sent"] <= totals[0]["sent"]


class Block(torch.nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.norm, self.mix = torch.nn.LayerNorm(4), mix
        self.up, self.down = torch.nn.Linear(4, 6), torch.nn.Linear(6, 4)

    def forward(self, hidden):
        return hidden + self.mix(self.down(self.up(self.norm(hidden)).tanh()))


class Stack(torch.nn.Module):
    def __init__(self, mix=torch.tanh):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.ModuleList(Block(mix) for _ in range(2))

    def forward(self, hidden):
        for layer in self.layers:
            hidden = layer(hidden)
        return {"loss": hidden.square().mean()}


class MixingStack(Stack):
    def forward(self, hidden):
        for layer in self.layers:
            hidden = layer(hidden).cumsum(1)
        return {"loss": hidden.square().mean()}


class Reversed(torch.autograd.Function):
    forward = backward = staticmethod(lambda context, tensor: tensor.flip(1))


def changed_in_place(hidden):
    hidden[:, 0] = 1
    return hidden


OWN_PLAN = {"tensor_parallel_plan": {"up": "colwise", "down": "rowwise"}}
HIDDEN = {"hidden": torch.linspace(-1, 2, 40).view(2, 5, 4).sin()}


@case(2)
def what_mixes_positions_is_gathered_or_refused():
    positions = torch.arange(5.0).unsqueeze(-1)
    for mix in (lambda x: x.cumsum(1), lambda x: x - x.mean(1, True), lambda x: positions * x, changed_in_place):
        assert_one_pass_is_unchanged(Stack(mix), SEQUENCE | OWN_PLAN, HIDDEN)
    with pytest.raises(AnychipError, match="gradient would be lost. Drop sequence_parallel"):
        assert_one_pass_is_unchanged(Stack(Reversed.apply), SEQUENCE | OWN_PLAN, HIDDEN)
    with pytest.raises(AnychipError, match="cannot serve MixingStack.*cumsum.*without sequence_parallel"):
        sharded(MixingStack(), SEQUENCE | OWN_PLAN)
    _, sharding, plan = assert_one_pass_is_unchanged(
        MixingStack(), TENSOR | OWN_PLAN | {"sequence_parallel": "auto"}, HIDDEN
    )
    assert sharding.sequence_shards == plan["sequence shards"].value == 1


@case("xla", exhaustive=True, sequence=("gemma2", ODD | ONE_HEAD | {"num_hidden_layers": 1}))
def by_vocabulary_and_sequence_on_xla(family, changes):
    rows, expected = COMPLETE.rows(8), COMPLETE.model(family, **changes)
    losses = oracle.train(expected, rows, 4, max_norm=1.0)
    trainer = build(COMPLETE.model(family, **changes), plain(max_grad_norm=1.0), rows, runtime=Runtime(**SEQUENCE))
    trainer.train()
    assert (trainer.model.device.type, trainer.plan["sequence shards"].value) == ("xla", SIZE)
    assert logged(trainer) == pytest.approx(losses, abs=1e-4)
    oracle.assert_same_weights(saved(trainer, expected), expected, 1e-4)


@case("xla")
def tensor_ranks_record_one_graph():
    """Stand-ins that keep the tensors on the device take the collectives' place, so only the graphs mean anything."""
    import torch_xla

    model, runtime = COMPLETE.model("gemma2", **ODD, **ONE_HEAD, num_hidden_layers=1), Runtime(**SEQUENCE)
    runtime.prepare(model)
    ids, group = BATCH["input_ids"][:, :5].to(runtime.device), runtime.collectives
    stand_ins = {
        "all_reduce": lambda _, tensor, op="sum": tensor,
        "all_gather_even": lambda _, tensor: torch.cat([tensor, tensor]),
        "reduce_scatter": lambda _, tensor: sum(tensor.chunk(2)),
    }
    torch_xla.sync()
    with mock.patch.multiple(type(group), **stand_ins), sharding_record(model).sharding.loss_only():
        model(ids, labels=ids).loss.backward()
    graph = torch_xla._XLAC._get_xla_tensors_hlo([weight.grad for weight in model.parameters()])
    first, second = group.all_gather_object(graph)
    assert first == second and "dot(" in graph
