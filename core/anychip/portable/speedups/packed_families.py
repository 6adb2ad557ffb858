"""The forward pass of each family of models on packed tokens, through the model's own layers."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import modeling_outputs
from transformers.utils.generic import ModelOutput

from anychip.portable.speedups.packed_attention import PackedBatch


@dataclass(frozen=True)
class Family:
    #: The packed embeddings, and anything else that each layer needs.
    embed: Callable[[Any, dict[str, Tensor], PackedBatch], tuple[Tensor, Any]]
    layers: Callable[[Any], Any]
    #: Takes the layer, the tokens, their packing, what `embed` gave, and the only tokens whose output is read, if not
    #: all. For a family that classifies by them, those are each example's first.
    run_layer: Callable[[Any, Tensor, PackedBatch, Any, Tensor | None], Tensor]
    output: type[ModelOutput]
    final_norm: str | None = None
    #: Whether its classifier reads only each example's first token.
    classifies_by_first: bool = False


def _rate(dropout: torch.nn.Dropout) -> float:
    return float(dropout.p) if dropout.training else 0.0


def _only(read: Tensor | None, tokens: Tensor) -> Tensor:
    return tokens if read is None else tokens.index_select(0, read)


def _heads(projected: Tensor, size: int) -> Tensor:
    return torch.unflatten(projected, -1, (-1, size))


def _encoder_embed(body: Any, inputs: dict[str, Tensor], packed: PackedBatch) -> tuple[Tensor, None]:
    return packed.pack(body.embeddings(**{n: v for n, v in inputs.items() if n != "attention_mask"})), None


def _bert_layer(layer: Any, tokens: Tensor, packed: PackedBatch, _: None, read: Tensor | None) -> Tensor:
    own, wanted = layer.attention.self, _only(read, tokens)
    projected = (
        _heads(each, own.attention_head_size) for each in (own.query(wanted), own.key(tokens), own.value(tokens))
    )
    query, key, value = projected
    attended = packed.attend(query, key, value, _rate(own.dropout), only_first=read is not None)
    hidden = layer.attention.output(attended, wanted)
    return torch.as_tensor(layer.output(layer.intermediate(hidden), hidden))


def _distilbert_layer(layer: Any, tokens: Tensor, packed: PackedBatch, _: None, read: Tensor | None) -> Tensor:
    own, wanted = layer.attention, _only(read, tokens)
    projected = (own.q_lin(wanted), own.k_lin(tokens), own.v_lin(tokens))
    query, key, value = (_heads(each, own.dim // own.n_heads) for each in projected)
    attended = own.out_lin(packed.attend(query, key, value, _rate(own.dropout), only_first=read is not None))
    hidden = layer.sa_layer_norm(attended + wanted)
    return torch.as_tensor(layer.output_layer_norm(layer.ffn.ff_chunk(hidden) + hidden))


def _gpt2_embed(body: Any, inputs: dict[str, Tensor], packed: PackedBatch) -> tuple[Tensor, None]:
    tokens = packed.pack(body.wte(inputs["input_ids"])) + body.wpe(packed.positions)
    if "token_type_ids" in inputs:
        tokens = tokens + packed.pack(body.wte(inputs["token_type_ids"]))
    return body.drop(tokens), None


def _gpt2_layer(layer: Any, tokens: Tensor, packed: PackedBatch, _: None, read: Tensor | None) -> Tensor:
    own = layer.attn
    query, key, value = (_heads(each, own.head_dim) for each in own.c_attn(layer.ln_1(tokens)).chunk(3, -1))
    attended = packed.attend(query, key, value, _rate(own.attn_dropout), causal=True)
    hidden = _only(read, tokens) + own.resid_dropout(own.c_proj(_only(read, attended)))
    return torch.as_tensor(hidden + layer.mlp(layer.ln_2(hidden)))


def _llama_embed(body: Any, inputs: dict[str, Tensor], packed: PackedBatch) -> tuple[Tensor, Any]:
    embedded = body.embed_tokens(inputs["input_ids"])
    # For the padded length, on which some kinds of rotary embedding depend.
    angles = body.rotary_emb(embedded, torch.arange(embedded.shape[1], device=embedded.device)[None])
    return packed.pack(embedded), [each[0, packed.positions] for each in angles]


def _llama_layer(layer: Any, tokens: Tensor, packed: PackedBatch, angles: Any, read: Tensor | None) -> Tensor:
    own, normed = layer.self_attn, layer.input_layernorm(tokens)
    query, key, value = (_heads(project(normed), own.head_dim) for project in (own.q_proj, own.k_proj, own.v_proj))
    if hasattr(own, "q_norm"):
        query, key = own.q_norm(query), own.k_norm(key)
    query, key = sys.modules[type(own).__module__].apply_rotary_pos_emb(query, key, *angles)
    rate = own.attention_dropout if own.training else 0.0
    attended = packed.attend(query, key, value, rate, causal=True, scale=own.scaling)
    hidden = _only(read, tokens) + own.o_proj(_only(read, attended))
    return torch.as_tensor(hidden + layer.mlp(layer.post_attention_layernorm(hidden)))


_BERT = Family(
    _encoder_embed,
    lambda body: body.encoder.layer,
    _bert_layer,
    modeling_outputs.BaseModelOutputWithPoolingAndCrossAttentions,
    classifies_by_first=True,
)
_DISTILBERT = Family(
    _encoder_embed,
    lambda body: body.transformer.layer,
    _distilbert_layer,
    modeling_outputs.BaseModelOutput,
    classifies_by_first=True,
)
_GPT2 = Family(
    _gpt2_embed, lambda body: body.h, _gpt2_layer, modeling_outputs.BaseModelOutputWithPastAndCrossAttentions, "ln_f"
)
_LLAMA = Family(_llama_embed, lambda body: body.layers, _llama_layer, modeling_outputs.BaseModelOutputWithPast, "norm")

FAMILIES = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "camembert"), _BERT),
    "distilbert": _DISTILBERT,
    "gpt2": _GPT2,
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), _LLAMA),
}
