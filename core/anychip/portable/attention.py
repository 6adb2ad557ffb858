"""Attention from plain operations, in place of a device's fused kernel."""

import torch
from torch.nn import functional

from anychip.contracts import AttentionCall, AttentionKernel


class PlainAttention(AttentionKernel):
    def __init__(self, only_with_dropout: bool) -> None:
        self._only_with_dropout = only_with_dropout

    def attend(self, call: AttentionCall) -> torch.Tensor | None:
        if self._only_with_dropout and not call.dropout_p:
            return None
        return attend(
            call.query,
            call.key,
            call.value,
            call.attn_mask,
            call.dropout_p,
            call.is_causal,
            call.scale,
            call.enable_gqa,
        )


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """Compute what `scaled_dot_product_attention` does. A query whose keys are all masked gives zeros."""
    if enable_gqa:
        key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale) @ key.transpose(-2, -1)).float()
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, -torch.inf) if attn_mask.dtype is torch.bool else scores + attn_mask
    all_masked = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(all_masked, 0).softmax(-1).masked_fill(all_masked, 0)
    return functional.dropout(weights, dropout_p).to(value.dtype) @ value
