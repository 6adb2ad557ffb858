"""Attention within each example of a packed sequence, through transformers' interfaces for masks and attention."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, sdpa_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from anychip.attributes import replaced
from anychip.contracts import PackedAttentionCall
from anychip.errors import describe, warn
from anychip.portable.attention_interface import own_attention
from anychip.portable.autocast import autocast_dtype
from anychip.portable.speedups.attention_groups import AttentionGroups, unfused_attention
from anychip.portable.speedups.packed_tokens import PackedTokens

#: Two half-precision kernels differ by less than this share of their result.
_KERNEL_TOLERANCE = 2e-2
#: With any of these, attention is more than a softmax of scaled products.
_EXTRAS = ("dropout", "position_bias", "softcap", "s_aux")


class PackedAttention:
    """How one backend computes attention over packed tokens."""

    def __init__(
        self, scores_per_group: int, fused_dropout: bool, kernel: Callable[[PackedAttentionCall], Tensor | None] | None
    ) -> None:
        self.scores_per_group, self.fused_dropout, self.kernel = scores_per_group, fused_dropout, kernel
        #: A verdict never changes, since a block that is recomputed must attend in the same way as before.
        self._is_exact: dict[tuple[bool, bool], bool] = {}

    def by_kernel(self, call: PackedAttentionCall, in_groups: Callable[[], Tensor]) -> Tensor | None:
        """Call the backend's kernel. It may refuse fp32 and so escape the probe, so check each new kind of call."""
        if self.kernel is None:
            return None
        if (kind := (call.is_causal, call.window is None)) not in self._is_exact:
            try:
                with torch.no_grad():
                    if (found := self.kernel(call)) is None:
                        return None
                    expected = in_groups()[0].float()
                    if (found.float() - expected).norm() > _KERNEL_TOLERANCE * expected.norm() or found.isnan().any():
                        raise ValueError("its result differs from the model's own attention")
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                warn(f"The backend's kernel for packed attention is not used for one kind of mask ({describe(error)}).")
                self._is_exact[kind] = False
            else:
                self._is_exact[kind] = True
        return self.kernel(call) if self._is_exact[kind] else None


@dataclass(kw_only=True, eq=False)
class PackedMask:
    """Takes the place of a mask. The model hands it on to its attention, also when it recomputes a block."""

    attention: PackedAttention
    queries: PackedTokens
    keys: PackedTokens
    #: The arguments with which the model asked for its mask.
    asked: dict[str, Any]
    #: The indices of the only tokens whose output is read after the last block, if not all are.
    read: Tensor | None
    #: Whether attention has been computed with it since this was last cleared.
    attended: bool = False

    @property
    def is_causal(self) -> bool:
        return bool(self.asked.get("allow_is_causal_skip"))

    @property
    def window(self) -> int | None:
        """The size of a sliding window or a chunk, if an example is long enough to meet it."""
        size: int | None = self.asked.get("local_size")
        return size if size is not None and max(self.keys.lengths) >= size else None

    @property
    def is_usual(self) -> bool:
        """Whether it is causal or lets every token see every other, apart from a window."""
        return self.is_causal or bool(self.asked.get("allow_is_bidirectional_skip"))

    @cached_property
    def _groups(self) -> AttentionGroups:
        return AttentionGroups(self.queries, self.keys, self.attention.scores_per_group)

    @cached_property
    def _group_masks(self) -> list[Tensor | None]:
        """For each group, where a query sees a key. A causal group needs none, as its padding comes last."""
        groups = self._groups.groups
        if self.is_usual and self.window is None:
            return [None if self.is_causal else group.real_keys for group in groups]
        dense: Any = sdpa_mask(**{**self.asked, "allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})
        # A padded query may see no key, which would make NaN of its unused result, and so of the gradient.
        return [seen | ~seen.any(-1, keepdim=True) for seen in (group.part_of(dense) for group in groups)]

    @cached_property
    def _boundaries(self) -> Tensor:
        sizes = torch.tensor([0, *(self.queries.lengths[example] for example in self.queries.order)])
        return self.queries.to_device(sizes.cumsum(0, dtype=torch.int32))

    def attend(self, name: str, own: Callable[..., Any], states: tuple[Tensor, ...], **keywords: Any) -> Tensor:
        """Turn queries, keys and values of (1, heads, tokens, features) into (1, tokens, heads, features)."""
        self.attended = True
        in_groups = partial(self._in_groups, name, own, states, keywords)
        if self.keys is not self.queries or not self.is_usual:
            return in_groups()
        longest = max(self.keys.lengths)
        if "flash" in name:
            bounds = {"cu_seq_lens_q": self._boundaries, "cu_seq_lens_k": self._boundaries}
            return own(*states, None, **{**keywords, **bounds, "max_length_q": longest, "max_length_k": longest})[0]  # type: ignore[no-any-return]
        has_extras = any(isinstance(keywords.get(extra), Tensor) or keywords.get(extra) for extra in _EXTRAS)
        is_chunked = self.window is not None and keywords.get("sliding_window") is None
        if self.attention.kernel is None or name != "sdpa" or has_extras or is_chunked:
            return in_groups()
        dtype = autocast_dtype(states[2].device.type) or states[2].dtype
        query, key, value = (each[0].transpose(0, 1).to(dtype) for each in states)
        call = PackedAttentionCall(
            query=query,
            key=key,
            value=value,
            boundaries=self._boundaries,
            longest=longest,
            is_causal=self.is_causal,
            window=self.window and self.window - self.is_causal,
            scale=keywords.get("scaling"),
        )
        result = self.attention.by_kernel(call, in_groups)
        return in_groups() if result is None else result[None]

    def _in_groups(
        self, name: str, own: Callable[..., Any], states: tuple[Tensor, ...], keywords: dict[str, Any]
    ) -> Tensor:
        """Call the model's own attention on padded groups of examples of similar length."""
        groups, results = self._groups, []
        keywords = {**keywords, "position_ids": None} if "position_ids" in keywords else keywords
        unfused = name == "sdpa" and keywords.get("dropout") and not self.attention.fused_dropout
        with replaced(functional, **({"scaled_dot_product_attention": unfused_attention} if unfused else {})):
            for group, mask, query, key, value in zip(
                groups.groups, self._group_masks, *groups.split(*states), strict=True
            ):
                biases = {n: group.part_of(each) for n, each in keywords.items() if getattr(each, "ndim", 0) == 4}
                if name == "eager":
                    mask = _additive(mask, self.is_causal, query)
                elif "flash" in name:
                    mask = None if mask is None else mask[:, 0, 0]
                given = {**keywords, **biases, "is_causal": self.is_causal}
                results.append(own(query, key, value, mask, **given)[0])
        return groups.join(results)


def masks_among(*arguments: object) -> list[PackedMask]:
    """Find the packed masks among a layer's arguments, one of which may be a dictionary with a mask of each kind."""
    inner = (each for value in arguments for each in (value.values() if isinstance(value, dict) else [value]))
    return [each for each in inner if isinstance(each, PackedMask)]


def _additive(seen: Tensor | None, is_causal: bool, query: Tensor) -> Tensor | None:
    lowest, length = torch.finfo(query.dtype).min, query.shape[2]
    if seen is None:
        return query.new_full((length, length), lowest).triu_(1)[None, None] if is_causal else None
    return torch.where(seen, query.new_zeros(()), lowest)


def packed_masks(
    name: str,
    attention: PackedAttention,
    tokens: PackedTokens,
    encoder_tokens: PackedTokens | None,
    read: Tensor | None,
) -> AbstractContextManager[None]:
    """A context in which a model whose attention has this name gets a `PackedMask` for each mask that it makes."""

    def make(**asked: Any) -> PackedMask:
        is_across = encoder_tokens is not None and asked.get("allow_is_bidirectional_skip")
        keys = encoder_tokens if encoder_tokens is not None and is_across else tokens
        return PackedMask(attention=attention, queries=tokens, keys=keys, asked=asked, read=read)

    return _overriding(ALL_MASK_ATTENTION_FUNCTIONS, name, make)


def attending_to_packed_masks(name: str) -> AbstractContextManager[None]:
    """A context in which the attention of this name accepts a `PackedMask`, and treats any other as before."""
    return _overriding(ALL_ATTENTION_FUNCTIONS, name, _accepting_packed_masks(name, ALL_ATTENTION_FUNCTIONS.get(name)))


def _overriding(interface: Any, name: str, function: Callable[..., object]) -> AbstractContextManager[None]:
    return replaced(interface, _local_mapping={**interface._local_mapping, name: function})


@cache  # A compiled block would be compiled again for each new function.
def _accepting_packed_masks(name: str, registered: Callable[..., Any] | None) -> Callable[..., object]:
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **keywords: Any) -> object:
        own = partial(registered or own_attention(module, name), module)
        mask = args[0] if args else keywords.get("attention_mask")
        if not isinstance(mask, PackedMask):
            return own(query, key, value, *args, **keywords)
        keywords.pop("attention_mask", None)
        return mask.attend(name, own, (query, key, value), **keywords), None

    return attend  # type: ignore[no-any-return]
