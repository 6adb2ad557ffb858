"""The base of the speed-ups that skip padding.

They replace the forward pass of a model's body (its base model or encoder), so its head and loss see the full batch.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, TypeAlias, cast

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.utils.generic import ModelOutput

from anychip.attributes import replaced
from anychip.contracts import Pass, Speedup, SpeedupContext
from anychip.errors import warn
from anychip.host_copies import host_values
from anychip.portable.blocks import base_model
from anychip.portable.speedups.inspection import has_hooks, is_stock, pretrained_models
from anychip.portable.speedups.pass_wrapper import around_forward

_READ = "_anychip_positions_read"
#: Set on a body while one speed-up computes it, so that another that is beneath it stands aside.
_TAKEN = "_anychip_sped_up"
#: What a decoder is given of its encoder.
ENCODED = ("encoder_hidden_states", "encoder_attention_mask")
_ALONG_TOKENS = ("input_ids", "attention_mask", "token_type_ids")
# These keywords are for the loss or the caller, and do not affect what a body computes.
_HARMLESS = ("return_dict", "num_items_in_batch")

Forward: TypeAlias = Callable[..., ModelOutput]


def body_of(owner: PreTrainedModel) -> PreTrainedModel:
    """The model's encoder or base model. Some base models only wrap a decoder, which the head calls directly."""
    if owner.config.is_encoder_decoder:
        return cast(PreTrainedModel, owner.get_encoder())
    decoder = getattr(owner.base_model, "decoder", None)
    return decoder if isinstance(decoder, PreTrainedModel) else cast(PreTrainedModel, owner.base_model)


def reading_only(body: nn.Module, positions: torch.Tensor) -> AbstractContextManager[None]:
    """Declare that the body's output is read only where `positions` is true, so that packing can skip the rest.

    `positions` is on the host, with the shape (examples, width).
    """
    return replaced(body, **{_READ: positions})


def positions_read(body: nn.Module, shape: Sequence[int]) -> torch.Tensor | None:
    """Return what `reading_only` has declared, if that was for a batch of this shape."""
    positions: torch.Tensor | None = vars(body).get(_READ)
    return positions if positions is not None and positions.shape == shape else None


def _layers(body: PreTrainedModel) -> list[nn.Module]:
    """List the modules whose hooks a speed-up would show other shapes. The embeddings keep their shapes."""
    try:
        embeddings = body.get_input_embeddings()
    except NotImplementedError:
        embeddings = body
    return [module for module in body.modules() if module not in (body, embeddings)]


def groups(lengths: Sequence[int], cost_of_example: Callable[[int], float], cost_of_group: float) -> list[range]:
    """Split examples, sorted longest first, into the cheapest groups, given that each is padded to its longest."""
    starts = [index for index, length in enumerate(lengths) if index == 0 or length != lengths[index - 1]]
    best: dict[int, tuple[float, list[range]]] = {0: (0.0, [])}
    for end in (*starts[1:], len(lengths)):
        costs = {at: cost + (end - at) * cost_of_example(lengths[at]) for at, (cost, _) in best.items()}
        start = min(costs, key=costs.__getitem__)
        best[end] = (costs[start] + cost_of_group, [*best[start][1], range(start, end)])
    return best[len(lengths)][1]


class BodySpeedup(Speedup, ABC):
    """Calls `compute` in place of a body's forward pass, for each batch whose padding can safely be skipped."""

    def __init__(self, context: SpeedupContext, *, with_decoders: bool = False) -> None:
        models = pretrained_models(context.model)
        self._decoders = {
            each.get_decoder(): each for each in models if with_decoders and each.config.is_encoder_decoder
        }
        self.owners = {**{body_of(owner): owner for owner in models}, **self._decoders}
        # Watching reads the device. A stock model's own loss has no term that could begin later.
        self._watches_filler = not (context.loss_only and is_stock(base_model(context.model)))
        self._first_argument = {
            body: next(iter(inspect.signature(body.forward).parameters), "") for body in self.owners
        }
        self._layers = {body: _layers(body) for body in self.owners}
        self._idle: str | None = None
        self._filler_is_read = False

    def refusal(self) -> str | None:
        """Say why the model's padding cannot be skipped, if that is known without a probe."""
        if not self.owners:
            return "the model holds none of transformers' models"
        if any("capacity" in name for body in self.owners for name in vars(body.config)):
            return "an expert takes only so many of a batch's tokens, which a probe's few examples cannot show"
        return next(filter(None, map(self.obstacle, self.owners)), None)

    def obstacle(self, body: PreTrainedModel) -> str | None:
        """Say why this call of a body is computed in full. A callback may add a hook at any step."""
        if self._filler_is_read:
            return "the padding is read"
        return "the model's layers have hooks" if any(map(has_hooks, self._layers[body])) else None

    @abstractmethod
    def compute(
        self, body: PreTrainedModel, forward: Forward, inputs: dict[str, torch.Tensor], lengths: list[int], probe: bool
    ) -> ModelOutput:
        """Return the body's output for right-padded examples of these lengths. `forward` is the body's own."""

    def filler(self, like: torch.Tensor, shape: Sequence[int], probe: bool) -> torch.Tensor:
        """Make the hidden states for skipped positions. In a probe they are large, so that reading them shows.

        They are never zero, since a loss may divide by each token's norm before it masks the padding.
        """
        token = ((30 if probe else 1) * torch.arange(shape[-1], device=like.device).cos()).to(like.dtype)
        if torch.is_grad_enabled() and self._watches_filler and not probe:
            # Under a frozen body too, or no reader would show.
            token.requires_grad_().register_hook(self._notice_reading)
        return token.expand(*shape).clone()

    def _notice_reading(self, gradient: torch.Tensor) -> None:
        """Stop skipping once the filler gets a gradient, as from a loss term that had no weight during the probe."""
        if gradient.nan_to_num(0, 0, 0).any() and not self._filler_is_read:
            self._filler_is_read = True
            warn(
                "The loss has begun to read positions that a speed-up leaves out, such as padding, so this pass's "
                "gradient is not exact. They are computed from here on; speedups=False does that from the start."
            )

    @contextmanager
    def for_pass(self, how: Pass) -> Iterator[None]:
        self._idle = "another speed-up does this work, or the model's body was not called"
        with ExitStack() as stack:
            for body in self.owners:
                stack.enter_context(around_forward(body, partial(self._forward, body, how)))
            yield

    def idle(self) -> str | None:
        return self._idle

    def _forward(self, body: PreTrainedModel, how: Pass, forward: Forward, *args: object, **keywords: Any) -> object:
        if vars(body).get(_TAKEN):
            return forward(*args, **keywords)
        given = {name: value for name, value in keywords.items() if value is not None and value is not False}
        if isinstance(kept := given.get("logits_to_keep"), int) and not kept:  # Zero keeps them all.
            del given["logits_to_keep"]
        inputs = {**given, self._first_argument[body]: args[0]} if args and args[0] is not None else given
        accepted = (*_ALONG_TOKENS, *(ENCODED if body in self._decoders else ()))
        others = inputs.keys() - {*accepted, *_HARMLESS}
        wants = [name for name in ("output_attentions", "output_hidden_states") if getattr(body.config, name, False)]
        if len(args) > 1 or others or wants or keywords.get("return_dict") is False:
            reason = f"the model's body is given {', '.join(sorted(others) or wants) or 'other inputs'}"
        elif obstacle := self.obstacle(body):
            reason = obstacle
        elif not (lengths := _lengths(inputs, how)):
            reason = "the inputs are not token sequences with ordinary padding on the right"
        else:
            self._idle = None
            with replaced(body, **{_TAKEN: True}):
                return self.compute(body, forward, {n: inputs[n] for n in accepted if n in inputs}, lengths, how.trial)
        self._idle = self._idle and reason
        return forward(*args, **keywords)


def right_padded_lengths(mask: torch.Tensor) -> list[int]:
    """Return each example's length from a mask on the host, or nothing unless all its padding is on the right."""
    lengths = mask.ne(0).sum(1)
    on_the_right = torch.equal(mask, (torch.arange(mask.shape[1]) < lengths[:, None]).to(mask.dtype))
    return lengths.tolist() if on_the_right and lengths.all() else []


def _lengths(inputs: dict[str, Any], how: Pass) -> list[int]:
    """Return each example's length, or nothing unless the batch is right-padded and its padding may be skipped."""
    ids, mask = inputs.get("input_ids"), inputs.get("attention_mask")
    if ids is None or ids.ndim != 2 or any(inputs[name].shape != ids.shape for name in _ALONG_TOKENS if name in inputs):
        return []
    if "encoder_attention_mask" in inputs and not right_padded_lengths(host_values(inputs["encoder_attention_mask"])):
        return []
    if mask is None:
        return [ids.shape[1]] * len(ids)
    mask = host_values(mask)
    return right_padded_lengths(mask) if how.may_skip_padding or (mask.all() and not how.trial) else []
