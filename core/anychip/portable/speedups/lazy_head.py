"""Gives a stock language model lazy logits, whose cross-entropy is computed at the labelled positions in chunks."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from anychip.attributes import replaced
from anychip.contracts import Pass, Speedup, SpeedupContext
from anychip.errors import warn
from anychip.plan import Plan
from anychip.portable.autocast import autocast_dtype
from anychip.portable.speedups.bodies import reading_only
from anychip.portable.speedups.chunked_loss import Head, summed_linear_loss, summed_loss, widened
from anychip.portable.speedups.inspection import has_hooks
from anychip.portable.speedups.labelled_places import labelled, places_of
from anychip.portable.speedups.lazy_logits import LazyLogits, Recipe
from anychip.portable.speedups.pass_wrapper import around_forward
from anychip.portable.speedups.tied_weight import sharing_one_gradient
from anychip.portable.tensor.exchange import eager
from anychip.portable.tensor.vocabulary import keeping_shards


def hooks_see_logits(owner: PreTrainedModel) -> bool:
    """Whether the user has hooked the model or any layer of its head. A masked language model's head has several."""
    body = owner.base_model
    head = [owner.get_output_embeddings(), *(each for each in owner.children() if body not in (owner, each))]
    return has_hooks(owner) or any(has_hooks(layer) for part in head for layer in part.modules())


def report_standing_aside(plan: Plan) -> None:
    plan.record("logits", "computed in full", "a hook or the loss began to read them, so labelled_head was skipped")


@dataclass(frozen=True)
class _ModelCall:
    #: On the host: the positions whose logits the model's loss is expected to read.
    predicting: Tensor
    #: What the model will divide a summed loss by, if it was told.
    divisor: Tensor | int | None
    trial: bool


class LazyHead(Speedup):
    """Only the model's own loss is computed in chunks. Whatever else reads the logits gets real ones."""

    def __init__(self, owner: PreTrainedModel, context: SpeedupContext, logits_at_once: int) -> None:
        self._owner, self._head = owner, owner.get_output_embeddings()
        self._decoder = owner.get_decoder() if owner.config.is_encoder_decoder else owner.base_model
        self._embeddings = [module for module in owner.modules() if type(module) is nn.Embedding]
        self._loss_only, self._move, self._plan = context.loss_only, context.backend.move, context.plan
        self._chunk = max(1, logits_at_once // self._head.out_features)
        self._call: _ModelCall | None = None
        self._made: list[weakref.ref[LazyLogits]] = []
        self._used = self._is_read = False
        self._may_warn = True

    @contextmanager
    def for_pass(self, how: Pass) -> Iterator[None]:
        # A probe needs no warning, since it refuses what changes the gradient.
        self._used, self._made, self._may_warn = False, [], not how.trial
        with around_forward(self._owner, partial(self._forward, how)):
            yield
        # Logits that were kept for later must be those of the weights before the update.
        for reference in () if self._loss_only else self._made:
            if (logits := reference()) is not None:
                logits.computed()
        if not how.trial and (self._is_read or hooks_see_logits(self._owner)):
            report_standing_aside(self._plan)

    def idle(self) -> str | None:
        if self._is_read:
            return "the logits are read, by metrics or a loss of another kind"
        return None if self._used else "the model is given no labels, or computes its loss in its own way"

    def _forward(self, how: Pass, forward: Callable[..., object], /, *args: object, **keywords: Any) -> object:
        if keywords.get("labels") is None or self._is_read or hooks_see_logits(self._owner):
            return forward(*args, **keywords)
        if (targets := keywords.get("shift_labels")) is not None:
            predicting = labelled(targets)
        else:
            predicting = labelled(keywords["labels"], shifted=not self._owner.config.is_encoder_decoder)
        with ExitStack() as stack:
            call = _ModelCall(predicting, keywords.get("num_items_in_batch"), how.trial)
            stack.enter_context(replaced(self, _call=call))
            stack.enter_context(around_forward(self._head, self._lazy_logits))
            if self._loss_only:
                stack.enter_context(reading_only(self._decoder, predicting))
            stack.enter_context(sharing_one_gradient(self._head, self._embeddings))
            return forward(*args, **keywords)

    @eager
    def _lazy_logits(self, forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Any:
        mixed = autocast_dtype(hidden.device.type)
        dtype = mixed or hidden.dtype
        is_linear = getattr(forward, "__func__", None) is nn.Linear.forward
        linear = (self._head.weight, self._head.bias) if is_linear else None
        head = Head(forward, dtype, linear, keeping_shards=partial(keeping_shards, self._head))
        rows = torch.arange(hidden.shape[:-1].numel(), device="cpu").view(*hidden.shape[:-1], 1)

        @torch.set_grad_enabled(torch.is_grad_enabled())
        def compute() -> Tensor:
            self._is_read = True
            with torch.autocast(hidden.device.type, mixed) if mixed else nullcontext():
                return forward(hidden)

        return LazyLogits.of(Recipe(head, hidden.flatten(0, -2), rows), self._head.out_features, dtype, compute, self)

    def note(self, logits: LazyLogits) -> None:
        self._made.append(weakref.ref(logits))

    def note_lost_gradient(self) -> None:
        if self._may_warn:
            warn(
                "The loss has begun to give the logits to an autograd function of its own, which a speed-up cannot "
                "follow, so this pass's gradient is not exact. They are computed in full from here on; speedups=False "
                "does that from the start."
            )
        self._is_read, self._may_warn = True, False

    def cross_entropy(self, recipe: Recipe, targets: Tensor, *, mean: bool) -> Tensor | None:
        if (call := self._call) is None:
            return None
        rows = recipe.rows.flatten()
        # The head may be given other positions than the labels have, as when an image comes before the text.
        is_aligned = call.predicting.numel() == len(recipe.hidden)
        has_label = call.predicting.flatten()[rows] if is_aligned else labelled(targets)
        if call.trial and not torch.equal(has_label, labelled(targets)):
            raise ValueError("the model's loss reads other positions than its labels mark")
        self._used, count, places = True, int(has_label.sum()), places_of(has_label)
        places, sources = self._move(torch.stack([places, rows[places]]))
        hidden, targets, head = recipe.hidden.index_select(0, sources), targets.index_select(0, places), recipe.head
        if head.steps[-1:] == (widened,):  # The loss is in fp32 anyway.
            head = replace(head, steps=head.steps[:-1])
        # fp16 needs the loss's scale, which only backward knows.
        if head.linear is None or head.dtype is torch.float16 or not count:
            total = summed_loss(head, hidden, targets, self._chunk)
        else:
            divisor = count if mean or call.divisor is None else call.divisor
            total = summed_linear_loss(head, hidden, targets, self._chunk, divisor)
        return total / count if mean else total
