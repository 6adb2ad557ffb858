"""A causal language model's loss from logits that are sharded by vocabulary, so that no rank holds them in full."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

from anychip.attributes import replaced
from anychip.portable.speedups.inspection import is_stock
from anychip.portable.tensor.activation import ShardedActivation, gather_all
from anychip.portable.tensor.exchange import Exchange, eager
from anychip.portable.wrapping import is_watched, wrap_forward


def own_indices(ids: Tensor, tokens: int, exchange: Exchange) -> tuple[Tensor, Tensor]:
    """Each token's place in this rank's shard, or 0 if it is another rank's; and whether it is this rank's."""
    width = exchange.width(tokens)
    places = ids - exchange.rank_on(ids.device)[0] * width
    is_own = (places >= 0) & (places < width)
    # An id outside the vocabulary stays out of range, so that it fails on every rank as it does unsharded.
    return torch.where((ids < 0) | (ids >= tokens), width, torch.where(is_own, places, 0)), is_own


def cross_entropy(shard: Tensor, targets: Tensor, tokens: int, exchange: Exchange) -> Tensor:
    """The loss of each target. The ranks exchange three numbers for each."""
    width = shard.shape[-1]
    if width * exchange.size != tokens:
        shard = shard.masked_fill(exchange.own_places(width, shard.device) >= tokens, -torch.inf)
    places, is_own = own_indices(targets, tokens, exchange)
    own_total, picked = shard.logsumexp(-1), shard.gather(-1, places.unsqueeze(-1)).squeeze(-1)
    greatest = exchange.group.all_reduce(own_total.detach().clone(), "max")
    total, target = exchange.sum(torch.stack([(own_total - greatest).exp(), torch.where(is_own, picked, 0)]))
    return torch.add(total.log(), greatest - target)


def sharded_losses(logits: ShardedActivation, targets: Tensor, ignored: int) -> Tensor:
    """The loss of each position, which is zero where its target is `ignored`."""
    shard, counts = logits.own_shard().float().flatten(0, -2), targets != ignored
    losses = cross_entropy(shard, torch.where(counts, targets, 0), logits.shape[-1], logits._exchange)
    return torch.where(counts, losses, 0)


class VocabularyLoss:
    """Takes the place of a stock model's stock loss. Any other model or loss gets gathered logits."""

    def __init__(self, owner: PreTrainedModel, exchange: Exchange) -> None:
        self._owner, self._exchange = owner, exchange
        self.loss_only = False
        self._takes_shards = False
        # Not the property, which warns of a model that has no type of loss.
        loss = vars(owner).get("_loss_function") or LOSS_MAPPING.get(getattr(owner, "loss_type", ""), ForCausalLMLoss)
        self.applies = is_stock(owner) and loss is ForCausalLMLoss and owner.get_output_embeddings() is not None
        if self.applies:
            owner.loss_function = self._loss
            wrap_forward(owner, self._forward)

    def takes_shards_of(self, head: nn.Module) -> bool:
        return self._takes_shards and not is_watched(head)

    def taking_shards(self) -> AbstractContextManager[None]:
        """A context in which the head does not gather its logits."""
        return replaced(self, _takes_shards=True)

    def _forward(self, forward: Callable[..., Any], /, *args: object, **keywords: object) -> object:
        loss = self._owner.loss_function  # Context parallel wraps it in a partial, and a user may replace it.
        is_ours = any(each == self._loss for each in (loss, *getattr(loss, "args", ())) if callable(each))
        if not (self.loss_only and is_ours and keywords.get("labels") is not None) or is_watched(self._owner):
            return forward(*args, **keywords)
        with self.taking_shards():
            output = forward(*args, **keywords)
        if isinstance(output, tuple):
            return tuple(map(_without_shards, output))
        return type(output)(**{name: _without_shards(value) for name, value in output.items()})

    @eager
    def _loss(
        self,
        logits: Tensor | ShardedActivation,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **keywords: Any,
    ) -> Tensor:
        if not isinstance(logits, ShardedActivation) or logits.is_gathered or logits.shape[-1] != vocab_size:
            given: Any = (gather_all(logits), labels, vocab_size, num_items_in_batch, ignore_index, shift_labels)
            return ForCausalLMLoss(*given, **keywords)
        if shift_labels is None:
            shift_labels = functional.pad(labels, (0, 1), value=ignore_index)[..., 1:]
        targets = shift_labels.to(logits.device).flatten()
        divisor = targets.ne(ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
        total = sharded_losses(logits, targets, ignore_index).sum()
        return total / (divisor.to(total.device) if torch.is_tensor(divisor) else divisor)


def _without_shards(value: object) -> object:
    if isinstance(value, ShardedActivation):
        return value.gathered() if value.is_gathered else None
    return value
