"""Runs the blocks of any model on transformers' attention interface on the real tokens alone."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.utils.generic import ModelOutput

from anychip.attributes import replaced
from anychip.contracts import PackedAttentionCall, Pass, Speedup, SpeedupContext
from anychip.host_copies import host_values
from anychip.portable.attention_interface import attention_layers, names_in_forward
from anychip.portable.blocks import has_layer_drop
from anychip.portable.speedups.bodies import ENCODED, BodySpeedup, Forward, positions_read, right_padded_lengths
from anychip.portable.speedups.inspection import has_hooks, is_stock
from anychip.portable.speedups.last_block import NarrowedBlock
from anychip.portable.speedups.packed_attention import (
    PackedAttention,
    attending_to_packed_masks,
    masks_among,
    packed_masks,
)
from anychip.portable.speedups.packed_blocks import PackedBlocks
from anychip.portable.speedups.packed_tokens import PackedTokens
from anychip.portable.speedups.pass_wrapper import around_forward
from anychip.portable.wrapping import is_users

#: If more of the tokens are read, selecting them in the last block costs more than it saves.
_MOST_READ = 0.8


@dataclass(frozen=True)
class _Stack:
    """A body's list of blocks, and their attention layers."""

    blocks: nn.ModuleList
    layers: list[Any]
    #: Everything inside the blocks.
    modules: list[nn.Module]
    has_cache: bool
    may_skip_blocks: bool
    #: The last block, if it runs once and has one attention layer.
    last: NarrowedBlock | None

    @classmethod
    def of(cls, body: PreTrainedModel) -> "_Stack | str":
        """Find the stack, or say why it cannot be packed."""
        text_model = getattr(body, "language_model", body)
        lists = [each for each in text_model.modules() if isinstance(each, nn.ModuleList) and attention_layers(each)]
        if not lists:
            return "the model does not use transformers' attention interface"
        blocks, layers = lists[0], attention_layers(lists[0])
        if not all(map(attention_layers, blocks)) or any(isinstance(each, nn.Conv1d) for each in blocks.modules()):
            return "the model also mixes tokens outside attention"
        # The probe's examples are too short to show an effect that begins far into the packed sequence.
        if any("arange" in names_in_forward(layer) for layer in layers):
            return "the model's attention counts positions by itself"
        if any(vars(each).get("chunk_size_feed_forward") for each in blocks.modules()):
            return "the model's feed-forward runs in chunks, which must divide the number of tokens"
        if not all(type(each).forward.__module__.startswith("transformers.") for each in (*blocks, *layers)):
            return "the model's layers have code of their own"
        skips = has_layer_drop(text_model)
        last = NarrowedBlock(blocks[-1]) if len(layers) == len(blocks) > 1 and not skips else None
        has_cache = "use_cache" in inspect.signature(body.forward).parameters
        return cls(blocks, layers, list(blocks.modules()), has_cache, skips, last)

    @property
    def attention(self) -> str:
        return self.layers[0].config._attn_implementation or "eager"

    def obstacle(self) -> str | None:
        """Say what keeps the stack from being packed now. A callback may change a layer at any step."""
        function = ALL_ATTENTION_FUNCTIONS.get(self.attention)
        if "flex" in self.attention or (function is not None and "flash" not in self.attention and is_users(function)):
            return f"the model's attention is {self.attention!r}"
        if any("forward" in vars(each) and is_users(each.forward) for each in self.modules):
            return "the model's layers have code of their own"
        return None

    def is_compiled(self) -> bool:
        return "forward" in vars(self.blocks[-1]) or bool(vars(self.blocks[-1]).get("_compiled_call_impl"))


class Packing(BodySpeedup):
    def __init__(self, context: SpeedupContext, attention: PackedAttention) -> None:
        super().__init__(context, with_decoders=True)
        self._attention, self._non_blocking = attention, context.backend.capabilities.non_blocking_copies
        found = {body: _Stack.of(body) for body in self.owners}
        self.stacks = {body: stack for body, stack in found.items() if isinstance(stack, _Stack)}
        self.refusals = [each if isinstance(each, str) else each.obstacle() for each in found.values()]
        self._classifiers = {body: owner for body, owner in self.owners.items() if _classifies_by_first(owner)}
        #: The bodies whose own classifier is running. Any other caller may read any token.
        self._classifying: set[PreTrainedModel] = set()
        self._narrowed: set[NarrowedBlock] = set()
        self._until_end_of_pass = ExitStack()

    @contextmanager
    def for_pass(self, how: Pass) -> Iterator[None]:
        with super().for_pass(how), self._until_end_of_pass as undo:
            undo.callback(self._narrowed.clear)
            for name in {stack.attention for stack in self.stacks.values()}:
                undo.enter_context(attending_to_packed_masks(name))
            for layer in (layer for stack in self.stacks.values() for layer in stack.layers):
                if hasattr(type(layer), "compute_bias"):
                    undo.enter_context(around_forward(layer, partial(_with_short_bias, layer)))
            for body, owner in self._classifiers.items():
                undo.enter_context(around_forward(owner, partial(self._classify, body)))
            yield

    def _classify(self, body: PreTrainedModel, forward: Forward, /, *args: object, **keywords: object) -> object:
        with replaced(self, _classifying={body}):
            return forward(*args, **keywords)

    def obstacle(self, body: PreTrainedModel) -> str | None:
        return super().obstacle(body) or self.stacks[body].obstacle()

    def compute(
        self, body: PreTrainedModel, forward: Forward, inputs: dict[str, Tensor], lengths: list[int], probe: bool
    ) -> ModelOutput:
        stack, ids, (encoded, encoder_mask) = self.stacks[body], inputs["input_ids"], map(inputs.get, ENCODED)
        to_device = partial(Tensor.to, device=ids.device, non_blocking=self._non_blocking)
        positions, encoder_tokens = positions_read(body, ids.shape), None
        no_cache = {"use_cache": False} if stack.has_cache else {}
        if encoded is not None:
            # The probe does not vary a decoder's padding, so only its labels can tell what is not needed.
            needed = _lengths_read(positions, ids.shape)
            if any(wanted > real for wanted, real in zip(needed, lengths, strict=True)):
                return forward(**inputs, **no_cache)
            lengths, everywhere = needed, torch.ones(encoded.shape[:2])
            encoder_lengths = right_padded_lengths(everywhere if encoder_mask is None else host_values(encoder_mask))
            encoder_tokens = PackedTokens(encoder_lengths, encoded.shape[1], to_device)
        tokens = PackedTokens(lengths, ids.shape[1], to_device)
        read = self._tokens_read(body, tokens, positions)
        blocks = PackedBlocks(
            tokens,
            partial(self.filler, probe=probe),
            read,
            None if encoded is None or encoder_tokens is None else (encoded, encoder_tokens),
        )
        with (
            packed_masks(stack.attention, self._attention, tokens, encoder_tokens, read),
            blocks.applied(stack.blocks, may_skip_blocks=stack.may_skip_blocks),
        ):
            return forward(**inputs, **no_cache)

    def _tokens_read(self, body: PreTrainedModel, tokens: PackedTokens, positions: Tensor | None) -> Tensor | None:
        """Return the tokens whose output is read, which are all that the last block finishes, or `None` for all."""
        if body in self._classifying:
            read = tokens.starts
        elif positions is not None:
            read = positions.flatten()[tokens.places].nonzero()[:, 0]
        else:
            return None
        stack = self.stacks[body]
        if not 0 < len(read) <= _MOST_READ * tokens.count or not stack.last or stack.is_compiled() or has_hooks(body):
            return None
        if stack.last not in self._narrowed:
            self._narrowed.add(stack.last)
            self._until_end_of_pass.enter_context(stack.last.applied())
        return tokens.to_device(read)


def _lengths_read(positions: Tensor | None, shape: torch.Size) -> list[int]:
    """Return each example's length up to the last position that is read. Without `positions`, all are."""
    examples, width = shape
    if positions is None:
        return [width] * examples
    return (positions * torch.arange(1, width + 1)).amax(1).clamp(min=1).tolist()


def _classifies_by_first(owner: PreTrainedModel) -> bool:
    """Whether the model is one of the encoders with a head that reads each example's first token alone."""
    is_classifier = type(owner).__name__.endswith("ForSequenceClassification") and is_stock(owner)
    is_encoder = not any(getattr(layer, "is_causal", True) for layer in attention_layers(owner))
    return is_classifier and is_encoder and getattr(owner.config, "classifier_pooling", "cls") == "cls"


def _with_short_bias(layer: Any, forward: Callable[..., object], *args: Tensor, **keywords: Any) -> object:
    """Run a layer with a relative position bias, as T5's, which would make it for all pairs of packed tokens."""
    if (mask := next(iter(masks_among(*args, *keywords.values())), None)) is None:
        return forward(*args, **keywords)
    if keywords.get("position_bias", False) is None and not layer.has_relative_attention_bias:
        keywords["position_bias"] = args[0].new_zeros(1, 1, 1, 1)
    compute_bias, widths = layer.compute_bias, (max(mask.queries.lengths), max(mask.keys.lengths))
    with replaced(layer, compute_bias=lambda queries, keys, *others, **named: compute_bias(*widths, *others, **named)):
        return forward(*args, **keywords)


def create(
    context: SpeedupContext,
    scores_per_group: int,
    fused_dropout: bool,
    kernel: Callable[[PackedAttentionCall], Tensor | None] | None,
) -> Speedup | str:
    speedup = Packing(context, PackedAttention(scores_per_group, fused_dropout, kernel))
    return next(filter(None, speedup.refusals), None) or speedup.refusal() or speedup
