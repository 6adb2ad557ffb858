"""Packs a batch's real tokens into one sequence, longest example first, and computes attention within each example."""

import itertools

import torch
from torch.nn import functional

from anychip.portable.speedups.bodies import groups

# Gathering a token for attention costs about as much as this many of its scores.
_SCORES_PER_TOKEN = 16


class PackedBatch:
    def __init__(
        self, lengths: list[int], width: int, device: torch.device, scores_per_group: int, fused_dropout: bool
    ) -> None:
        order = sorted(range(len(lengths)), key=lambda example: -lengths[example])
        sizes = [lengths[example] for example in order]
        starts = torch.tensor([0, *itertools.accumulate(sizes)][:-1])
        real = torch.arange(width) < torch.tensor(sizes)[:, None]
        places = (torch.tensor(order)[:, None] * width + torch.arange(width))[real]
        #: Each token's place in the flattened batch, its position in its example, and each example's first token.
        self.places, self.positions, self.firsts = places.to(device), (places % width).to(device), starts.to(device)
        self._fused_dropout = fused_dropout

        spans = groups(sizes, lambda size: size * (size + _SCORES_PER_TOKEN), scores_per_group)
        masks = [real[span.start : span.stop, : sizes[span.start]] for span in spans]
        self._shapes = [tuple(mask.shape) for mask in masks]
        self._masks = [None if mask.all() else mask[:, None, None].to(device) for mask in masks]
        # A padded place repeats the token before it, and is masked.
        in_groups = torch.cat([mask.flatten() for mask in masks])
        self._spread = None if in_groups.all() else (in_groups.cumsum(0) - 1).to(device)
        self._collect = in_groups.nonzero()[:, 0].to(device)

    def pack(self, padded: torch.Tensor) -> torch.Tensor:
        return padded.flatten(0, 1).index_select(0, self.places)

    def _in_groups(self, tokens: torch.Tensor) -> list[torch.Tensor]:
        spread = tokens if self._spread is None else tokens.index_select(0, self._spread)
        parts = spread.split([count * size for count, size in self._shapes]) if len(self._shapes) > 1 else [spread]
        return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, self._shapes, strict=True)]

    def attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        dropout: float,
        *,
        causal: bool = False,
        only_first: bool = False,
        scale: float | None = None,
    ) -> torch.Tensor:
        """Attend within each example. Shapes are (tokens, heads, features); `only_first` has one query an example."""
        if (sharing := query.shape[1] // key.shape[1]) > 1:
            key, value = key.repeat_interleave(sharing, 1), value.repeat_interleave(sharing, 1)
        queries = (
            query[:, :, None].split([count for count, _ in self._shapes]) if only_first else self._in_groups(query)
        )
        # Causal attention needs no mask, since the padding comes after every real token.
        masks = [None] * len(queries) if causal else self._masks
        attention = (
            functional.scaled_dot_product_attention if self._fused_dropout or not dropout else _unfused_attention
        )
        results = [
            attention(*each, dropout_p=dropout, is_causal=causal, scale=scale).transpose(1, 2).flatten(0, 1)
            for each in zip(queries, self._in_groups(key), self._in_groups(value), masks, strict=True)
        ]
        joined = (torch.cat(results) if len(results) > 1 else results[0]).flatten(1)
        return joined if only_first or self._spread is None else joined.index_select(0, self._collect)


def _unfused_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    *,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> torch.Tensor:
    scores = (query @ key.transpose(2, 3)).mul_(scale or query.shape[-1] ** -0.5)
    if is_causal:
        scores += scores.new_full(scores.shape[2:], -torch.inf).triu_(1)
    elif mask is not None:
        scores += torch.where(mask, 0.0, -torch.inf)
    return functional.dropout(scores.softmax(-1), dropout_p).to(value.dtype) @ value
