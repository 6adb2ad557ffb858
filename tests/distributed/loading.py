"""Each rank reads or initialises only its own shards, and the result is that of one process."""

import shutil
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import transformers
from accelerate import init_empty_weights

from anychip import Runtime, hookimpl, load_model, portable, register
from anychip.checkpoints import manifest, pretrained
from anychip.contracts import ModelParallel, ModelParallelOffer
from anychip.layout import deferred
from anychip.layout.initialising import defer_initialisation
from distributed import COMBINED, FULL, GROUPS, LAYOUTS, PIPELINE, RANK, SIZE, TENSOR, each
from distributed.cases import case
from distributed.layouts import STEP, local_size, saved
from support import oracle
from support.plugins import register_backend
from support.tasks import CAUSAL, CLASSIFY, VOCABULARY
from support.trainers import ADAMW, build, extended

CAUSAL_LM = transformers.AutoModelForCausalLM


def store(model, folder="base"):
    if RANK == 0:
        model.save_pretrained(folder, max_shard_size="8KB")
    Runtime().collectives.barrier()


@contextmanager
def counting_reads():
    """Yields a list with the number of elements in each read of a stored weight."""
    counts = []

    def counted(read, like, origin):
        return deferred.deferred(lambda box: counts.append(read(box).numel()) or read(box), like, origin)

    with mock.patch.object(pretrained, "deferred", counted):
        yield counts


def trains_as(model, expected, layout, task=CAUSAL):
    rows = task.rows(20)
    trainer = build(model, extended(**STEP, **layout), rows)
    trainer.train()
    oracle.train(expected, rows, 14)
    oracle.assert_same_weights(saved(trainer, expected), expected)


@case(2, data=("gpt2", {}), tied=("gpt2", FULL), transposed=("gpt2", TENSOR), fused=("mixtral", FULL))
@case(4, tensor_and_full=("llama", TENSOR | FULL), groups=("llama", GROUPS), few_experts=("mixtral", FULL))
def a_loaded_model_trains_as_the_oracle(family, layout):
    store(CAUSAL.model(family).bfloat16())
    with counting_reads() as counts:
        model = load_model(CAUSAL_LM, "base", dtype=torch.float32)
        assert not counts
        trains_as(model, CAUSAL_LM.from_pretrained("base", dtype=torch.float32), layout)
    # Unsharded weights are also read to compare the ranks', and GPT-2's are rearranged from views of the full ones.
    if layout not in ({}, TENSOR):
        assert sum(counts) == local_size(model.parameters())


@case(2, **each(LAYOUTS), exhaustive=["zero"])
def a_new_head_and_added_tokens(layout):
    def loaded(load, seed):
        torch.manual_seed(seed)
        model = load(transformers.AutoModelForSequenceClassification, "base", num_labels=3, dtype=torch.float32)
        model.resize_token_embeddings(VOCABULARY + 3)
        model.get_input_embeddings().weight.data[5] = 0.25
        return model

    store(CAUSAL.model("llama").half())
    expected = loaded(lambda cls, *args, **keywords: cls.from_pretrained(*args, **keywords), seed=0)
    trains_as(loaded(load_model, seed=RANK), expected, layout, CLASSIFY)


@case(2, full=(FULL,), tensor=(TENSOR,), exhaustive=["tensor"])
def lora_on_a_loaded_model(layout):
    def adapted(base):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
        return peft.get_peft_model(base, config)

    store(CAUSAL.model("llama"))
    rows, expected = CAUSAL.rows(20), adapted(CAUSAL.model("llama"))
    oracle.train(expected, rows, 14)
    for resume in (None, "out/checkpoint-1"):
        with counting_reads() as counts:
            model = adapted(load_model(CAUSAL_LM, "base"))
            build(model, extended(**STEP, **layout, save_strategy="steps", save_steps=1), rows).train(resume)
        assert sum(counts) == local_size(weight for weight in model.parameters() if not weight.requires_grad)
        oracle.assert_same_weights(peft.PeftModel.from_pretrained(CAUSAL.model("llama"), "out/checkpoint-2"), expected)


@case(2, data=({},), full=(FULL,))
def ranks_that_load_different_weights_start_from_rank_0s(layout):
    for rank in range(SIZE):
        store(CAUSAL.model("gpt2", seed=rank), f"base-{rank}")
    trains_as(load_model(CAUSAL_LM, f"base-{RANK}"), CAUSAL.model("gpt2"), layout)


@case(2)
def replicas_are_equal_though_one_token_differs_between_their_files():
    for rank in range(SIZE):
        model = CAUSAL.model("llama")
        model.get_input_embeddings().weight.data[20] += rank
        store(model, f"base-{rank}")
    Runtime().prepare(model := load_model(CAUSAL_LM, f"base-{RANK}"))
    oracle.assert_same_weights(model, CAUSAL.model("llama"), 0)


@case(2, data=({},), full=(FULL,), tensor=(TENSOR,))
def only_rank_0_has_loaded_the_weights(layout):
    """As `cpu_ram_efficient_loading` leaves them. The others then never hold the full model, if it is sharded."""
    model, sizes, empty = CAUSAL.model("llama"), [], torch.empty
    if RANK:
        model.to("meta").model.rotary_emb.to_empty(device="cpu")

    def note_full_weights(*args, **keywords):
        sizes.append(sum(w.numel() for w in model.parameters() if not w.is_meta and type(w) is torch.nn.Parameter))
        return empty(*args, **keywords)

    with mock.patch.object(torch, "empty", note_full_weights):
        Runtime(**layout).prepare(model)
    if RANK and layout:
        assert max(sizes) < model.num_parameters() / 2
    trains_as(model, CAUSAL.model("llama"), layout)


@case(2, **each(LAYOUTS))
@case(4, **each(COMBINED))
@case(2, pipeline=(PIPELINE,))
def a_model_on_the_meta_device_gets_the_same_weights_in_any_layout(layout):
    def empty():
        with init_empty_weights():
            return CAUSAL.model("gpt2")

    expected, model = empty(), empty()
    torch.manual_seed(3)
    defer_initialisation(expected)
    runtime = Runtime(**layout)
    torch.manual_seed(3 + RANK)
    runtime.prepare(model)
    assert model.lm_head.weight is model.transformer.wte.weight
    runtime.save("saved", model)
    oracle.assert_same_weights(type(model).from_pretrained("saved"), expected, 0)


@case(2)
def a_model_whose_weights_are_stored_under_other_names_resumes():
    settings = {**STEP, **ADAMW, **FULL, "save_strategy": "steps", "save_steps": 1}
    build(CAUSAL.model("mixtral"), extended(**settings, output_dir="a"), CAUSAL.rows(20)).train()
    with counting_reads() as counts:
        model = CAUSAL.model("mixtral", seed=1)
        build(model, extended(**settings, output_dir="b"), CAUSAL.rows(20)).train("a/checkpoint-1")
    oracle.assert_same_weights(*(CAUSAL_LM.from_pretrained(f"{run}/checkpoint-2") for run in "ab"), 0)
    assert sum(counts) <= local_size(model.parameters())


@case(2)
def the_ranks_share_the_checksums_of_each_copy_of_a_checkpoint():
    def checksummed(folder):
        with mock.patch.object(manifest, "describe_file", side_effect=manifest.describe_file) as spy:
            runtime.load(folder, model, optimizer)
        return runtime.collectives.all_gather_object({call.args[0].name for call in spy.call_args_list})

    runtime, model = Runtime(**FULL), CAUSAL.model("llama")
    model, optimizer = runtime.prepare(model, torch.optim.AdamW(model.parameters()))
    runtime.save("shared", model, optimizer)
    files = set(manifest.read_manifest(Path("shared"))["files"])
    first, second = checksummed("shared")
    assert first and second and first ^ second == files
    assert checksummed(shutil.copytree("shared", f"own-{RANK}")) == [files, files]


@case(2, slices=(portable.tensor_parallel_offer(),), unaware=(None,))
def other_plugins_shard_a_loaded_model(offer):
    class Unaware(ModelParallel):
        """Knows only `shard`, and leaves the model as it is."""

        def shard(self, model):
            assert {type(weight) for weight in model.parameters()} == {torch.nn.Parameter}

    name = "loading-unaware" if offer is None else "loading-slices"
    offer = offer or ModelParallelOffer(name=name, tensor_parallel=True, fully_shard=False, create=lambda _: Unaware())

    class Plugin:
        @hookimpl
        def anychip_model_parallel(self, backend):
            return [offer] if backend.name == name else []

        @hookimpl
        def anychip_collectives(self, backend):
            return [portable.collectives_offer("gloo")] if backend.name == name else []

    register(Plugin, name)
    register_backend(name, priority=-5)
    store(CAUSAL.model("llama"))
    with counting_reads() as counts:
        model = load_model(CAUSAL_LM, "base")
        trains_as(model, CAUSAL.model("llama"), {**TENSOR, "backend": name})
    # A model that is read in full is also read to compare the ranks'.
    assert sum(counts) == local_size(model.parameters()) * (2 if name == "loading-unaware" else 1)


@case(2)
def reading_most_weights_before_sharding_warns():
    store(CAUSAL.model("llama"))
    model = load_model(CAUSAL_LM, "base").bfloat16()
    with mock.patch("anychip.layout.reading_shards._WORTH_A_WARNING_BYTES", 0), pytest.warns(match="read them in full"):
        Runtime(**FULL).prepare(model)
