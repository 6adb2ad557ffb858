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
from anychip.contracts import Pass, Speedup
from anychip.errors import warn
from anychip.portable.speedups.inspection import has_hooks, pretrained_models

_READ = "_anychip_positions_read"
_ALONG_TOKENS = ("input_ids", "attention_mask", "token_type_ids")
# These keywords are for the loss or the caller, and do not affect what a body computes.
_HARMLESS = ("return_dict", "num_items_in_batch")

Forward: TypeAlias = Callable[..., ModelOutput]


def body_of(owner: PreTrainedModel) -> PreTrainedModel:
    return cast(PreTrainedModel, owner.get_encoder() if owner.config.is_encoder_decoder else owner.base_model)


def reading_only(body: nn.Module, positions: torch.Tensor) -> AbstractContextManager[None]:
    """Declare that the body's output is read only where `positions` is true, so that packing can skip the rest."""
    return replaced(body, **{_READ: positions})


def positions_read(body: nn.Module) -> torch.Tensor | None:
    return getattr(body, _READ, None)


def has_layer_hooks(body: PreTrainedModel) -> bool:
    """Whether a layer has a hook that a speed-up would skip, or show other shapes. The embeddings keep their shapes."""
    try:
        embeddings = body.get_input_embeddings()
    except NotImplementedError:
        return True
    return any(has_hooks(module) for module in body.modules() if module not in (body, embeddings))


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

    def __init__(self, model: nn.Module) -> None:
        self.owners = {body_of(owner): owner for owner in pretrained_models(model)}
        self._first_argument = {
            body: next(iter(inspect.signature(body.forward).parameters), "") for body in self.owners
        }
        self._idle: str | None = None
        self._filler_is_read = False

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
        token.requires_grad_(torch.is_grad_enabled())  # Under a frozen body too, or no reader would show.
        if token.requires_grad and not probe:
            token.register_hook(self._notice_reading)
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
                stack.enter_context(replaced(body, forward=partial(self._forward, body, body.forward, how)))
            yield

    def idle(self) -> str | None:
        return self._idle

    def _forward(self, body: PreTrainedModel, forward: Forward, how: Pass, *args: object, **keywords: Any) -> object:
        given = {name: value for name, value in keywords.items() if value is not None and value is not False}
        inputs = {**given, self._first_argument[body]: args[0]} if args and args[0] is not None else given
        others = inputs.keys() - {*_ALONG_TOKENS, *_HARMLESS}
        wants = [name for name in ("output_attentions", "output_hidden_states") if getattr(body.config, name, False)]
        if len(args) > 1 or others or wants or keywords.get("return_dict") is False:
            self._idle = f"the model's body is given {', '.join(sorted(others) or wants) or 'other inputs'}"
        elif self._filler_is_read or has_layer_hooks(body):  # A callback may add a hook at any step.
            self._idle = "the padding is read, or the model's layers have hooks"
        elif (lengths := _lengths(inputs, how)) is None:
            self._idle = "the inputs are not token sequences with ordinary padding on the right"
        else:
            self._idle = None
            return self.compute(body, forward, {n: inputs[n] for n in _ALONG_TOKENS if n in inputs}, lengths, how.trial)
        return forward(*args, **keywords)


def _lengths(inputs: dict[str, Any], how: Pass) -> list[int] | None:
    """Return each example's length, or `None` unless the batch is right-padded and its padding may be skipped."""
    ids, mask = inputs.get("input_ids"), inputs.get("attention_mask")
    if ids is None or ids.ndim != 2 or any(inputs[name].shape != ids.shape for name in _ALONG_TOKENS if name in inputs):
        return None
    if mask is None:
        return [ids.shape[1]] * len(ids)
    mask = mask.cpu()
    lengths = mask.ne(0).sum(1)
    on_the_right = torch.equal(mask, (torch.arange(ids.shape[1]) < lengths[:, None]).to(mask.dtype))
    allowed = how.may_skip_padding or (mask.all() and not how.trial)
    return lengths.tolist() if on_the_right and lengths.all() and allowed else None
