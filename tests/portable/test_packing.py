"""Packing serves any model on the attention interface, with the backend's kernel where there is one."""

import copy
import itertools
from dataclasses import replace

import pytest
import torch
import transformers
from torch.nn import functional
from transformers.integrations import flash_attention

import anychip
from anychip import portable
from anychip.contracts import PackedAttentionCall
from anychip_cuda import packed_attention
from support import architectures
from support.speedups import needs_transformers_5, trains_like_a_plain_loop, used
from support.tasks import CAUSAL, CLASSIFY, COMPLETE, TRANSLATE, collate
from support.trainers import build, extended

pytestmark = needs_transformers_5


@pytest.mark.parametrize(
    ("head", "family", "settings"),
    [
        ("CausalLM", "gemma3_text", {}),
        ("CausalLM", "gpt_oss", {}),  # Experts, attention sinks and windows, with eager attention.
        ("MaskedLM", "modernbert", {}),
        ("Seq2SeqLM", "bart", {}),
        ("Seq2SeqLM", "t5", {"gradient_checkpointing": True}),
    ],
)
def test_families_need_no_code_of_their_own(head, family, settings):
    """The first step, which is probed, is shorter than any window. The second is not."""
    model = architectures.tiny_model(head, family)
    examples = architectures.examples(head, model, [12, 7, 9, 11, 8, 70, 41, 10])
    assert "packing" in used(trains_like_a_plain_loop(model, examples, architectures.collate, **settings))


@pytest.mark.parametrize(
    ("family", "reason"),
    [("llama4_text", "counts positions"), ("lfm2", "outside attention"), ("bloom", "attention interface")],
)
def test_a_model_that_cannot_be_packed_says_why(family, reason):
    changes = {"layer_types": ["conv", "full_attention"]} if family == "lfm2" else {}
    config = architectures._rebuilt(transformers.AutoConfig.for_model(family), **changes)
    trainer = build(transformers.AutoModelForCausalLM.from_config(config), extended(speedups=True), CAUSAL.rows(4))
    trainer.train()
    assert reason in trainer.plan["speed-up packing"].reason


def test_a_relative_bias_is_made_for_one_example_and_not_for_all_packed_tokens(monkeypatch):
    model, examples, sizes = TRANSLATE.model("t5"), TRANSLATE.rows(16, longest=20), []
    kind = type(model.encoder.block[0].layer[0].SelfAttention)
    own = kind.compute_bias
    monkeypatch.setattr(kind, "compute_bias", lambda self, *a, **k: sizes.append(max(a[:2])) or own(self, *a, **k))
    assert "packing" in used(trains_like_a_plain_loop(model, examples))
    assert max(sizes) <= 20


def test_any_block_may_be_the_last_under_layer_drop():
    model = architectures.tiny_model("Seq2SeqLM", "bart")
    model.model.encoder.layerdrop = model.model.decoder.layerdrop = 0.5
    examples = architectures.examples("Seq2SeqLM", model, [12, 7, 9, 30] * 6)
    trainer = build(model, extended(speedups=True), examples, data_collator=architectures.collate)
    assert (trainer.train().global_step, "packing" in used(trainer)) == (6, True)


def test_a_batch_with_as_many_real_tokens_as_it_is_wide():
    def to_twelve(rows):
        filler = {"input_ids": 0, "attention_mask": 0, "labels": -100}
        return {n: functional.pad(v, (0, 12 - v.shape[1]), value=filler[n]) for n, v in collate(rows).items()}

    rows = [{name: values[:6] for name, values in row.items()} for row in CAUSAL.rows(40) if len(row["labels"]) > 5]
    assert "packing" in used(trains_like_a_plain_loop(CAUSAL.model("llama"), rows[:4], to_twelve))


@pytest.mark.parametrize("nested", [False, True])
def test_each_of_several_texts_is_packed(nested):
    def pairs(rows):
        texts = {"query": collate(rows), "answer": collate([{n: v[:3] for n, v in row.items()} for row in rows])}
        return texts if nested else {f"{text}_{n}": v for text, columns in texts.items() for n, v in columns.items()}

    def embed(model, batch, text):
        ids, mask = (batch[text][n] if nested else batch[f"{text}_{n}"] for n in ("input_ids", "attention_mask"))
        return (model.bert(ids, attention_mask=mask)[0] * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    def in_batch_negatives(model, batch):
        scores = embed(model, batch, "query") @ embed(model, batch, "answer").T
        return functional.cross_entropy(scores, torch.arange(len(scores)))

    rows = [{n: row[n] for n in ("input_ids", "attention_mask")} for row in CLASSIFY.rows(16, longest=30)]
    trainer = trains_like_a_plain_loop(CLASSIFY.model("bert"), rows, pairs, in_batch_negatives)
    assert ("packing" in used(trainer), "speed-ups held back" in trainer.plan) == (True, False)


def one_by_one(query, key, value, boundaries, scale, left, right):
    """A stand-in for a variable-length kernel, whose window has two sides, with -1 for no limit."""
    results = []
    for start, end in itertools.pairwise(boundaries.tolist()):
        ahead = torch.arange(end - start) - torch.arange(end - start)[:, None]
        seen = ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
        states = (each[start:end].transpose(0, 1) for each in (query, key, value))
        results.append(functional.scaled_dot_product_attention(*states, seen, scale=scale, enable_gqa=True))
    return torch.cat(results, 1).transpose(0, 1)


def offering(monkeypatch, kernel):
    offers = portable.speedup_offers
    monkeypatch.setattr(portable, "speedup_offers", lambda **given: offers(**given, packed_attention=kernel))


def by_the_contract(call):
    reach = -1 if call.window is None else call.window
    return one_by_one(
        call.query, call.key, call.value, call.boundaries, call.scale, reach, 0 if call.is_causal else reach
    )


@pytest.mark.parametrize(("head", "family"), [("CausalLM", "gemma3_text"), ("MaskedLM", "modernbert")])
def test_a_backends_kernel_gets_all_examples_in_one_call(head, family, monkeypatch):
    calls, model = [], architectures.tiny_model(head, family)
    offering(monkeypatch, lambda call: calls.append(call) or by_the_contract(call))
    examples = architectures.examples(head, model, [12, 7, 9, 11, 8, 90, 41, 10])
    trains_like_a_plain_loop(model, examples, architectures.collate)
    assert (calls[-1].boundaries.tolist(), calls[-1].longest) == ([0, 90, 131, 141, 149], 90)
    assert calls[-1].window == (architectures.WINDOW - 1 if calls[-1].is_causal else model.config.sliding_window)


def test_a_wrong_kernel_is_dropped_with_a_warning(monkeypatch):
    offering(monkeypatch, lambda call: by_the_contract(replace(call, window=None)))
    with pytest.warns(anychip.AnychipWarning, match="kernel for packed attention is not used.*differs"):
        assert "packing" in used(trains_like_a_plain_loop(COMPLETE.model("mistral"), COMPLETE.rows(8)))


@pytest.mark.skipif(not packed_attention.HAS_KERNEL, reason="needs torch 2.13")
@pytest.mark.parametrize(("is_causal", "window"), [(True, None), (True, 2), (False, None), (False, 2)])
def test_cudas_kernel_is_called_as_torch_defines_it(is_causal, window, monkeypatch):
    """torch's own function runs, down to the operator that only a GPU has."""
    from torch.nn.attention import varlen

    def stand_in(query, key, value, starts, key_starts, longest, longest_key, causal, scale, sides, *_):
        return one_by_one(query, key, value, starts, scale, sides[0], 0 if causal else sides[1]), None, None

    monkeypatch.setattr(varlen.torch.ops.torch_attn, "_varlen_attn", stand_in)
    monkeypatch.setattr(packed_attention, "_has_flash_attention", lambda device: True)
    query, key, value = (torch.randn(9, heads, 8).bfloat16() for heads in (4, 2, 2))
    bounds = {"boundaries": torch.tensor([0, 6, 9], dtype=torch.int32), "longest": 6}
    call = PackedAttentionCall(
        query=query, key=key, value=value, **bounds, is_causal=is_causal, window=window, scale=0.3
    )
    assert torch.equal(packed_attention.attend(call), by_the_contract(call))
    assert packed_attention.attend(replace(call, query=query.float())) is None


def test_a_model_with_flash_attention_makes_one_call_for_each_layer(monkeypatch):
    calls = []

    def stand_in(query, key, value, attention_mask, softmax_scale, cu_seq_lens_q=None, **_):
        """For the function under transformers' own, which needs a GPU. Padding on the right is causally unseen."""
        calls.append(cu_seq_lens_q)
        starts = torch.tensor([0, query.shape[1]]) if cu_seq_lens_q is None else cu_seq_lens_q
        return torch.stack(
            [one_by_one(*each, starts, softmax_scale, -1, 0) for each in zip(query, key, value, strict=True)]
        )

    monkeypatch.setattr(flash_attention, "_flash_attention_forward", stand_in)
    model, examples = COMPLETE.model("llama"), COMPLETE.rows(8)
    model.config._attn_implementation_internal = "flash_attention_2"
    assert "packing" in used(trains_like_a_plain_loop(model, examples))
    assert [int(each[-1]) for each in calls[-2:]] == [sum(len(row["labels"]) for row in examples[4:])] * 2


def test_a_kernel_that_is_wrong_for_one_kind_of_mask_still_recomputes_the_other(monkeypatch):
    """The block with a window comes second, so the first has used the kernel by the time that it fails."""
    offering(monkeypatch, lambda call: by_the_contract(replace(call, window=None)))
    layers = {"layer_types": ["full_attention", "sliding_attention"], "use_sliding_window": True, "sliding_window": 30}
    model = COMPLETE.model("qwen3", **layers)
    examples = COMPLETE.rows(4) + COMPLETE.rows(4, longest=70)
    with pytest.warns(anychip.AnychipWarning, match="kernel for packed attention is not used.*differs"):
        assert "packing" in used(trains_like_a_plain_loop(model, examples, gradient_checkpointing=True))


def test_a_decoders_padding_is_computed_if_it_has_labels():
    """The first batch, which is probed, has no such padding."""

    def with_the_pad_token_as_a_label(rows):
        batch = collate(rows)
        labels = batch["labels"]
        return {**batch, "labels": labels.clamp(min=0), "decoder_attention_mask": (labels != -100).long()}

    examples = [{**row, "labels": [5, 6, 7]} for row in TRANSLATE.rows(4)] + TRANSLATE.rows(4, seed=1)
    assert "packing" in used(trains_like_a_plain_loop(TRANSLATE.model("t5"), examples, with_the_pad_token_as_a_label))


def test_a_feed_forward_in_chunks_is_not_packed():
    """Each batch's width is a multiple of the chunk, but its number of real tokens is one only in the probe."""
    model = CLASSIFY.model("bert", chunk_size_feed_forward=2)
    lengths = (24, 24, 24, 24, 8, 5, 4, 4)
    examples = [{"input_ids": list(range(3, 3 + n)), "attention_mask": [1] * n, "labels": 1} for n in lengths]
    with pytest.warns(anychip.AnychipWarning, match="'packing' is not used.*in chunks"):
        trains_like_a_plain_loop(model, examples, speedups=["packing"])


@pytest.mark.parametrize(("task", "family"), [(COMPLETE, "llama"), (CLASSIFY, "bert"), (TRANSLATE, "t5")])
def test_a_model_that_is_copied_during_a_pass_is_independent(task, family):
    model, examples, copies = task.model(family), task.rows(8), []
    last = collate(examples[4:])

    def copying(model, batch):
        loss = model(**batch).loss
        if torch.equal(batch["input_ids"], last["input_ids"]):
            copies.append(copy.deepcopy(model))
        return loss

    assert "packing" in used(trains_like_a_plain_loop(model, examples, loss_of=copying))
    plain, sped_up = (each(**last).logits for each in copies)
    torch.testing.assert_close(sped_up, plain, rtol=1e-4, atol=1e-4)


@pytest.mark.exhaustive
def test_a_body_that_is_told_to_keep_all_logits_is_packed():
    model = architectures.tiny_model("CausalLM", "gemma4_text")
    examples = architectures.examples("CausalLM", model, [12, 7, 9, 11])
    trainer = build(model, extended(speedups=True), examples, data_collator=architectures.collate)
    trainer.train()
    assert "packing" in used(trainer)
