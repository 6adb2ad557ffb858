"""A pipeline computes what one process would, and refuses what it cannot."""

import os
import warnings
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import transformers
from torch.distributed.pipelining import Schedule1F1B
from torch.nn import functional

from anychip import AnychipError, Runtime, Trainer, load_model
from anychip.checkpoints import parts
from anychip.checks import probe
from distributed import FULL, PIPELINE, RANK, TENSOR, ZERO
from distributed.cases import case
from distributed.layouts import (
    STEP,
    local_size,
    lora,
    matches_the_oracle,
    resuming_is_exact_and_works_in_other_layouts,
    saved,
)
from distributed.loading import counting_reads, store, trains_as
from support import oracle
from support.tasks import CAUSAL, CLASSIFY, COMPLETE, collate, config
from support.trainers import Events, build, extended, logged


@case(
    2, llama=(COMPLETE, "llama"), tied=(COMPLETE, "gpt2"), classifier=(CLASSIFY, "llama"), exhaustive=["llama", "tied"]
)
@case(2, tied_with_windows=(CAUSAL, "gemma2"))
@case(2, exhaustive=True, windows=(CAUSAL, "mistral"), experts=(CAUSAL, "mixtral"), encoder=(CLASSIFY, "bert"))
def a_pipeline_matches_the_oracle(task, family):
    with mock.patch.object(Schedule1F1B, "step", autospec=True, side_effect=Schedule1F1B.step) as scheduled:
        trainer = matches_the_oracle(PIPELINE, task, family, count=30)  # The last step has one micro-batch.
    assert scheduled.call_count == trainer.state.global_step == 3
    assert local_size(trainer.model.parameters()) < 0.75 * task.model(family).num_parameters()
    assert (trainer.plan["pipeline blocks"].value, trainer.plan["pipeline schedule"].value) == ("1 + 1", "1F1B")


@case(4, tied=("gpt2",))
def four_stages_share_tied_weights_between_the_first_and_the_last(family):
    def model():
        return COMPLETE.model(family, n_layer=5)

    rows, expected = COMPLETE.rows(30), model()
    trainer = build(model(), extended(**STEP, pipeline_parallel_size=4, max_grad_norm=1.5), rows)
    trainer.train()
    assert logged(trainer) == pytest.approx(oracle.train(expected, rows, 14, max_norm=1.5), abs=1e-5)
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(oracle.evaluate(expected, rows), abs=1e-5)
    assert (trainer.model.lm_head.weight.numel() > 0) == (RANK in (0, 3))
    assert trainer.plan["pipeline blocks"].value == "1 + 1 + 2 + 1"
    oracle.assert_same_weights(saved(trainer, expected), expected)


@case(2, reentrant=(True,))
@case(2, exhaustive=True, non_reentrant=(False,))
def a_pipeline_with_activation_checkpointing(reentrant):
    settings = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    matches_the_oracle(PIPELINE, CAUSAL, "llama", count=20, **settings)


@case(2, alone=({},))
@case(4, exhaustive=True, tensor=(TENSOR,), full=(FULL,))
def a_pipeline_with_lora(more):
    lora("llama", "all-linear", PIPELINE | more)


@case(2)
def a_pipeline_whose_first_stage_is_frozen():
    def adapted():
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], layers_to_transform=[1], init_lora_weights=False)
        return peft.get_peft_model(CAUSAL.model("llama"), config)

    rows, expected = CAUSAL.rows(20), adapted()
    trainer = build(adapted(), extended(**STEP, **PIPELINE), rows)
    trainer.train()
    assert logged(trainer) == pytest.approx(oracle.train(expected, rows, 14), abs=1e-5)


@case(2)
def a_pipeline_with_a_loss_function_and_callbacks():
    def function(outputs, labels, num_items_in_batch):
        return functional.cross_entropy(outputs.logits, labels, label_smoothing=0.2)

    def smoothed(model, batch):
        return function(model(**batch), batch["labels"], None)

    rows, expected, events = CLASSIFY.rows(14), CLASSIFY.model("llama"), Events()
    args = extended(**STEP, **PIPELINE, num_train_epochs=2)
    trainer = build(CLASSIFY.model("llama"), args, rows, compute_loss_func=function, callbacks=[events])
    trainer.train()
    assert logged(trainer) == pytest.approx(oracle.train(expected, rows, 14, 2, loss_of=smoothed), abs=1e-5)
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(oracle.evaluate(expected, rows, smoothed), abs=1e-5)
    assert [name for name, *_ in events.seen].count("on_substep_end") == 2 * 4


@case(2, alone=({},))
@case(4, zero=(ZERO,))
@case(4, exhaustive=True, full=(FULL,), tensor=(TENSOR,))
def a_pipeline_resumes_exactly_and_in_other_layouts(more):
    resuming_is_exact_and_works_in_other_layouts(PIPELINE | more)


@case(4, exhaustive=True)
def a_pipeline_saves_where_each_host_has_its_own_disk():
    """With an optimizer whose state ZeRO-1 gives out by whole parameters, which each stage does in its own way."""

    class Momentum(torch.optim.SGD): ...

    def run(name, resume=None):
        model = CAUSAL.model("gpt2")
        saving = {"output_dir": name, "save_strategy": "steps", "save_steps": 1, "save_on_each_node": True}
        optimizers = (Momentum(model.parameters(), 0.1, momentum=0.9), None)
        build(model, extended(**STEP, **PIPELINE, **ZERO, **saving), rows, optimizers=optimizers).train(resume)
        return transformers.GPT2LMHeadModel.from_pretrained(f"{name}/checkpoint-3")

    Path(f"host-{RANK // 2}").mkdir(exist_ok=True)
    os.chdir(f"host-{RANK // 2}")
    rows, expected = CAUSAL.rows(30), CAUSAL.model("gpt2")
    oracle.train(expected, rows, 14, optimizer=Momentum(expected.parameters(), 0.1, momentum=0.9))
    oracle.assert_same_weights(run("a"), expected)
    oracle.assert_same_weights(run("b", "a/checkpoint-1"), expected)


@case(2)
def each_stage_reads_only_its_own_weights_and_saves_in_parts():
    expected = CAUSAL.model("llama", num_hidden_layers=4)
    store(expected)
    with counting_reads() as counts, mock.patch.object(parts, "SMALLEST_PART", 2**10):
        model = load_model(transformers.AutoModelForCausalLM, "base")
        trains_as(model, expected, PIPELINE)
    assert sum(counts) == local_size(model.parameters()) < 0.55 * expected.num_parameters()


@case(2, bf16=({"bf16": True}, 0.02), verified_and_sliced=({"verify": True}, 1e-5))
@case(2, exhaustive=True, fp16=({"fp16": True}, 0.01), compiled=({"torch_compile_backend": "aot_eager"}, 1e-5))
def a_pipeline_with_other_settings(settings, tolerance):
    def model():
        return CAUSAL.model("llama", num_hidden_layers=8, initializer_range=0.05)

    rows = CAUSAL.rows(20)
    trainer = build(model(), extended(**STEP, **PIPELINE, **settings), rows)
    with mock.patch.object(probe, "_LARGE_MODEL", 0):
        trainer.train()
    assert logged(trainer) == pytest.approx(oracle.train(model(), rows, 14), abs=tolerance)
    assert trainer.plan["verification"].value == ("passed" if "verify" in settings else "off")


@case(2)
def stages_draw_their_own_dropout_masks():
    model, masks = CAUSAL.model("gpt2", 0.5, embd_pdrop=0.0), []
    model.transformer.h[RANK].mlp.dropout.register_forward_hook(lambda _, __, output: masks.append(output == 0))
    runtime = Runtime(**PIPELINE)
    torch.manual_seed(0)
    runtime.prepare(model).train()(**collate(CAUSAL.rows(2)))
    assert not torch.equal(*runtime.collectives.all_gather_object(masks[0]))


@case(2, by_hand=(False,), train_step=(True,))
def a_pipeline_in_a_hand_written_loop(by_train_step):
    rows, expected, runtime = CAUSAL.rows(16), CAUSAL.model("gpt2"), Runtime(**PIPELINE)
    model = CAUSAL.model("gpt2")
    loader = torch.utils.data.DataLoader(rows, 8, collate_fn=collate)
    model, optimizer, loader = runtime.prepare(model, torch.optim.SGD(model.parameters(), oracle.LEARNING_RATE), loader)
    for batch in loader:
        if by_train_step:
            runtime.train_step(model, optimizer, batch, micro_batch_size=3, max_grad_norm=1.0)
        else:
            runtime.backward(model(**batch).loss)
            runtime.step(optimizer, max_grad_norm=1.0)
    oracle.train(expected, rows, 8, shuffle=False, max_norm=1.0)
    runtime.save("model", model)
    oracle.assert_same_weights(type(expected).from_pretrained("model"), expected)
    prompt = torch.tensor([[5, 6, 7]])
    assert torch.equal(*(each.eval().generate(prompt, max_new_tokens=4) for each in (model, expected)))


@case(2)
def a_pipeline_warns_when_its_stages_mostly_wait():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        build(CAUSAL.model("llama"), extended(**PIPELINE), CAUSAL.rows(4)).train()
    assert RANK or any("each stage waits 50%" in str(each.message) for each in caught)


@case(2)
def a_pipeline_refuses_what_it_cannot_run():
    class OwnStep(Trainer):
        def training_step(self, *args, **keywords):
            return super().training_step(*args, **keywords)

    def with_loss(function):
        return type("OwnLoss", (Trainer,), {"compute_loss": lambda _, model, batch, **__: function(model, batch)})

    class Skipping(transformers.LlamaForCausalLM):
        """Adds the embeddings to the logits, past the blocks."""

        def forward(self, input_ids, attention_mask=None, labels=None):
            logits = super().forward(input_ids, attention_mask, use_cache=False).logits
            logits = logits + self.model.embed_tokens(input_ids).sum(-1, keepdim=True)
            return {"loss": self.loss_function(logits, labels, logits.shape[-1]), "logits": logits}

    class Penalised(transformers.LlamaForCausalLM):
        def forward(self, input_ids, attention_mask=None, labels=None):
            loss = super().forward(input_ids, attention_mask, labels=labels, use_cache=False).loss
            return {"loss": loss + sum(weight.square().sum() for weight in self.parameters())}

    hooked, collected = CAUSAL.model("llama"), []
    hooked.model.layers[0].mlp.register_forward_hook(lambda _, __, output: collected.append(output.square().mean()))
    auxiliary = with_loss(lambda model, batch: model(**batch).loss + sum(collected))
    twice = with_loss(lambda model, batch: model(**batch).loss + model(**batch).loss)
    penalty = with_loss(lambda model, batch: model(**batch).loss + sum(p.square().sum() for p in model.parameters()))
    body = with_loss(lambda model, batch: model.model(batch["input_ids"])[0].sum())
    refused = {
        "OwnStep has its own training_step. Use fully_shard=True": (CAUSAL.model("llama"), OwnStep),
        r"calls model\(...\) 2 times": (CAUSAL.model("llama"), twice),
        "reads trained weights": (CAUSAL.model("llama"), penalty),
        "the loss reads trained": (Penalised(CAUSAL.model("llama").config), None),
        "what hooks have collected": (hooked, auxiliary),
        "was called alone": (CAUSAL.model("llama"), body),
        "reads the embeddings or an earlier block": (Skipping(CAUSAL.model("llama").config), None),
        "output_router_logits=True collects": (CAUSAL.model("mixtral", output_router_logits=True), None),
        "a block for each stage, and LlamaForCausalLM has 1": (CAUSAL.model("llama", num_hidden_layers=1), None),
        "one list of blocks": (transformers.AutoModelForSeq2SeqLM.from_config(config("t5")), None),
    }
    for message, (model, kind) in refused.items():
        trainer = build(model, extended(**STEP, **PIPELINE), CAUSAL.rows(14), kind)
        with pytest.raises(AnychipError, match=message):
            trainer.train()
        assert trainer.state.global_step == 0
    model = CAUSAL.model("llama")
    with pytest.raises(AnychipError, match="updates only its own weights, which LBFGS cannot do"):
        Runtime(**PIPELINE).prepare(model, torch.optim.LBFGS(model.parameters()))


@case(2)
def the_stages_agree_on_what_a_loss_draws_and_each_hook_runs_once():
    drawn, calls, model = [], [], CAUSAL.model("llama")

    class Drawing(Trainer):
        def compute_loss(self, model, batch, **_):
            drawn.append(float(torch.rand(())))
            return model(**batch).loss + 0 * torch.rand(())

    model.register_forward_hook(lambda _, __, output: calls.append(output.logits.ndim))
    trainer = build(model, extended(**STEP, **PIPELINE), CAUSAL.rows(14), Drawing)
    trainer.train()
    assert len({tuple(theirs) for theirs in trainer.runtime.collectives.all_gather_object(drawn)}) == 1
    calls.clear()
    model.model.layers[0].register_forward_hook(lambda *_: calls.append("first block"))
    model(torch.tensor([[1, 2]]))
    assert calls == ["first block"] * (RANK == 0) + [3]


@case(2)
def a_pipeline_sends_no_logits_where_only_the_loss_is_read():
    trainer, shapes = build(CAUSAL.model("llama"), extended(**PIPELINE)), []
    group = trainer.runtime.groups.pipeline
    trainer.predict(CAUSAL.rows(2))
    broadcast = group.broadcast
    with mock.patch.object(group, "broadcast", lambda *args: shapes.append(args[0].ndim) or broadcast(*args)):
        loss = trainer.evaluate(CAUSAL.rows(2))["eval_loss"]
    assert (shapes, loss) == ([0], pytest.approx(oracle.evaluate(CAUSAL.model("llama"), CAUSAL.rows(2)), abs=1e-5))


@case(2)
def an_error_on_one_stage_is_raised_on_all():
    model = Runtime(**PIPELINE).prepare(CAUSAL.model("llama"))
    for batch in (
        {"input_ids": torch.tensor([[999]])},
        {"input_ids": torch.tensor([[1, 2]]), "labels": torch.tensor([[1, 999]])},
    ):
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            model(**batch)
    assert model(torch.tensor([[1, 2]])).logits.isfinite().all()
