"""Arranges packed tokens into a few padded batches, for attention kernels that take examples of one length."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from anychip.portable.speedups.bodies import groups
from anychip.portable.speedups.packed_tokens import PackedTokens

# Gathering a token for attention costs about as much as this many of its scores.
_SCORES_PER_TOKEN = 16


@dataclass(frozen=True)
class AttentionGroup:
    examples: list[int]
    query_width: int
    key_width: int
    #: A mask of (examples, 1, 1, keys) on the device, unless no key is padding.
    real_keys: Tensor | None

    def part_of(self, scores: Tensor) -> Tensor:
        """Take the group's part of a mask or a bias of (examples or 1, heads, queries, keys)."""
        trimmed = scores[:, :, : self.query_width, : self.key_width]
        return trimmed if len(trimmed) == 1 else torch.stack([trimmed[example] for example in self.examples])


class _Spread:
    """One packed sequence's tokens, as the groups hold them. A padded position repeats the token before it."""

    def __init__(self, tokens: PackedTokens, members: Sequence[Sequence[int]]) -> None:
        indices, self.real = zip(*map(tokens.as_batch, members), strict=True)
        self._shapes = [tuple(each.shape) for each in indices]
        spread, real = (torch.cat([each.flatten() for each in parts]) for parts in (indices, self.real))
        self._spread = self._collect = None
        if not torch.equal(spread, torch.arange(tokens.count)):
            collect = torch.empty(tokens.count, dtype=torch.long).index_copy_(0, spread[real], real.nonzero()[:, 0])
            self._spread, self._collect = tokens.to_device(spread), tokens.to_device(collect)

    def split(self, states: Tensor) -> list[Tensor]:
        tokens = states.squeeze(0).transpose(0, 1)
        spread = tokens if self._spread is None else tokens.index_select(0, self._spread)
        parts = spread.split([count * width for count, width in self._shapes]) if len(self._shapes) > 1 else [spread]
        return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, self._shapes, strict=True)]

    def join(self, results: Sequence[Tensor]) -> Tensor:
        parts = [result.flatten(0, 1) for result in results]
        joined = torch.cat(parts) if len(parts) > 1 else parts[0]
        return (joined if self._collect is None else joined.index_select(0, self._collect)).unsqueeze(0)


class AttentionGroups:
    def __init__(self, queries: PackedTokens, keys: PackedTokens, scores_per_group: int) -> None:
        sizes = [keys.lengths[example] for example in keys.order]
        spans = groups(sizes, lambda size: size * (size + _SCORES_PER_TOKEN), scores_per_group)
        members = [keys.order[span.start : span.stop] for span in spans]
        self._keys = _Spread(keys, members)
        self._queries = self._keys if queries is keys else _Spread(queries, members)
        self.groups = [
            AttentionGroup(
                examples, asking.shape[1], real.shape[1], None if real.all() else keys.to_device(real[:, None, None])
            )
            for examples, asking, real in zip(members, self._queries.real, self._keys.real, strict=True)
        ]

    def split(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[list[Tensor], ...]:
        """Turn each of (1, heads, tokens, features) into one (examples, heads, width, features) for each group."""
        return self._queries.split(query), self._keys.split(key), self._keys.split(value)

    def join(self, results: Sequence[Tensor]) -> Tensor:
        """Turn the groups' (examples, width, heads, features) into (1, tokens, heads, features)."""
        return self._queries.join(results)


def unfused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Compute `scaled_dot_product_attention` in few operations, given that every query sees some key."""
    if enable_gqa:
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    scores = (query @ key.transpose(2, 3)).float().mul_(scale or query.shape[-1] ** -0.5)
    if is_causal:
        scores += scores.new_full(scores.shape[2:], -torch.inf).triu_(1)
    elif attn_mask is not None:
        scores += torch.where(attn_mask, 0.0, -torch.inf) if attn_mask.dtype is torch.bool else attn_mask
    return functional.dropout(scores.softmax(-1), dropout_p).to(value.dtype) @ value
