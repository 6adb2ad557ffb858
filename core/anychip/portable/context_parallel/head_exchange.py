"""Runs a model's own attention on the full sequence and a shard of the heads, as DeepSpeed-Ulysses does."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, PretrainedConfig

from anychip.errors import SettingError
from anychip.portable.attention_interface import own_attention
from anychip.portable.autocast import autocast_dtype
from anychip.portable.context_parallel.positions import Positions, pad_to

_IMPLEMENTATION = "anychip_context_parallel"


class _View:
    """An object with some attributes changed, while the object itself stays as it is."""

    def __init__(self, viewed: object, /, **changes: object) -> None:
        vars(self).update(changes, _viewed=viewed)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_viewed":  # `copy` and `pickle` ask before there is one.
            raise AttributeError(name)
        return getattr(self._viewed, name)


class DecoderPass:
    """One call of a decoder. This base class is one in which every rank computes all positions."""

    def attend(
        self, own_attention: Callable[..., Any], /, *arguments: Any, **keywords: Any
    ) -> tuple[torch.Tensor, Any]:
        return own_attention(*arguments, **keywords)  # type: ignore[no-any-return]


class RunningPass:
    """Holds a pass while the decoder computes it, or a block recomputes its part. Several may await backward."""

    current: DecoderPass | None = None


def redirect_attention(block: nn.Module, running: RunningPass) -> None:
    """Have a block's layers call our attention. The model's configuration, which is saved, still names its own."""
    AttentionInterface.register(_IMPLEMENTATION, _attend)
    for module in block.modules():
        if isinstance(config := vars(module).get("config"), PretrainedConfig):
            vars(module)["config"] = _View(config, _attn_implementation=_IMPLEMENTATION, _running=running)


def _attend(module: Any, *arguments: Any, **keywords: Any) -> object:
    config, current = module.config._viewed, module.config._running.current
    if current is None:
        raise SettingError(
            "Under context_parallel_size a block cannot run outside its model, as it does under a checkpoint wrapper "
            "of your own. Use gradient_checkpointing=True."
        )
    function = own_attention(module, config._attn_implementation)
    return current.attend(function, _View(module, config=config), *arguments, **keywords)


@dataclass(frozen=True)
class _Heads:
    """How attention's heads are divided. Key-value heads are repeated, and then all padded, only as far as needed."""

    count: int
    padded: int
    key_value_copies: int
    #: The query heads for each key-value head, after repeating.
    group_size: int

    @classmethod
    def dividing(cls, count: int, key_value_count: int, ranks: int) -> "_Heads":
        groups = count // key_value_count
        copies = groups if count % ranks else ranks // math.gcd(key_value_count, ranks)
        return cls(count, -(-count // ranks) * ranks, copies, groups // copies)


class ShardedPass(DecoderPass):
    def __init__(self, positions: Positions) -> None:
        self.positions = positions
        #: Those of the full sequence, by which flash attention finds packed examples.
        self.position_ids: torch.Tensor | None = None

    def attend(
        self,
        own_attention: Callable[..., Any],
        /,
        module: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: Any = None,
        *others: Any,
        **keywords: Any,
    ) -> tuple[torch.Tensor, None]:
        """Turn (examples, heads, shard, width) into (examples, shard, heads, width), as transformers expects."""
        if not query.shape[2] == key.shape[2] == self.positions.shard_length:
            raise SettingError(
                f"{type(module._viewed).__name__} attends to something other than the sequence itself, which "
                "context_parallel_size cannot shard. Use tensor_parallel_size or fully_shard=True."
            )
        heads = _Heads.dividing(query.shape[1], key.shape[1], self.positions.ranks.size)
        query = self._to_heads(query, 1, heads.padded)
        key, value = (
            self._to_heads(each, heads.key_value_copies, heads.padded // heads.group_size) for each in (key, value)
        )
        own_heads = partial(self._own_heads, heads)
        keywords = {name: own_heads(each) if _may_be_per_head(name, each) else each for name, each in keywords.items()}
        if keywords.get("position_ids") is not None:
            keywords["position_ids"] = self.position_ids
        if self.positions.shard_length == 1 and getattr(module.config, "is_causal", True):
            keywords.pop("is_causal", None)  # A layer turns it off for a single position, which it takes for decoding.
        sinks = {name: own_heads(each) for name, each in module._parameters.items() if getattr(each, "ndim", 0) == 1}
        if module.config._attn_implementation == "sdpa":
            attention_mask = self._additive(attention_mask, query)
        layer = _View(module, num_key_value_groups=heads.group_size, **sinks)
        output = own_attention(layer, query, key, value, own_heads(attention_mask), *others, **keywords)[0]
        return self._to_positions(output, heads.count), None

    def _to_heads(self, states: torch.Tensor, copies: int, count: int) -> torch.Tensor:
        """From all heads at this rank's positions to this rank's heads at all positions."""
        ranks = self.positions.ranks
        repeated = states.unsqueeze(2).expand(-1, -1, copies, -1, -1).flatten(1, 2)
        by_rank = pad_to(repeated, 1, count).unflatten(1, (ranks.size, -1)).permute(1, 3, 0, 2, 4)
        return ranks.exchange(by_rank).flatten(0, 1)[: self.positions.length].permute(1, 2, 0, 3)

    def _to_positions(self, output: torch.Tensor, count: int) -> torch.Tensor:
        ranks = self.positions.ranks
        by_rank = self.positions.padded(output, 1).unflatten(1, (ranks.size, -1)).transpose(0, 1)
        return ranks.exchange(by_rank).permute(1, 2, 0, 3, 4).flatten(2, 3)[:, :, :count].contiguous()

    def _own_heads(self, heads: _Heads, value: Any) -> Any:
        """Shard a vector or a mask that has an entry for each head, and leave anything else."""
        dim = {1: 0, 4: 1}.get(value.ndim) if isinstance(value, torch.Tensor) else None
        if dim is None or value.shape[dim] != heads.count or (dim, heads.count) == (1, 1):
            return value
        ranks = self.positions.ranks
        own = ranks.own_indices(heads.padded // ranks.size, value.device)
        return value.index_select(dim, own.clamp(max=heads.count - 1))

    def _additive(self, mask: Any, query: torch.Tensor) -> Any:
        """Convert a boolean mask once. torch would do so in each block, and keep every copy for backward."""
        if getattr(mask, "dtype", None) != torch.bool:
            return mask
        dtype = autocast_dtype(query.device.type) or query.dtype
        # transformers expands a mask that is the same for all examples.
        distinct = mask[:1] if mask.stride(0) == 0 else mask
        zero = query.new_zeros((), dtype=dtype)
        return self.positions.once(mask, dtype, lambda: torch.where(distinct, zero, -math.inf)).expand_as(mask)


def _may_be_per_head(name: str, value: object) -> bool:
    """The only such vector is that of the sinks. Another, such as `cu_seq_lens_q`, may have its length by chance."""
    return name == "s_aux" or getattr(value, "ndim", 0) == 4
