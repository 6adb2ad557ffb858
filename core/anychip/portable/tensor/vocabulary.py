"""Shards a model's token embeddings and its head by vocabulary."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from anychip.attributes import replaced
from anychip.portable.blocks import WEIGHT_READER, base_model, lora_variants
from anychip.portable.tensor.activation import VOCABULARY, ShardedActivation
from anychip.portable.tensor.exchange import Exchange, eager, padded
from anychip.portable.tensor.layers import local
from anychip.portable.tensor.vocabulary_loss import VocabularyLoss, own_indices


def language_model(model: nn.Module) -> PreTrainedModel | None:
    """The transformers model itself, or the one inside PEFT's wrapper."""
    inner = base_model(model)
    return inner if isinstance(inner, PreTrainedModel) else None


def vocabulary_ends(model: nn.Module) -> list[nn.Module]:
    """The input embeddings and the head, as far as the model has them."""
    if (owner := language_model(model)) is None:
        return []
    try:
        ends = [owner.get_input_embeddings(), owner.get_output_embeddings()]
    except (NotImplementedError, AttributeError):
        return []
    return [end for end in ends if isinstance(end, nn.Module)]


def vocabulary_reader(model: nn.Module) -> str | None:
    """What of the user's may rely on the embeddings' weight being one plain tensor."""
    weights = (weight for end in vocabulary_ends(model) for weight in end.parameters())
    if any(weight._backward_hooks or weight._post_accumulate_grad_hooks for weight in weights):
        return "a hook on their weight"
    return vars(model).get(WEIGHT_READER)


def vocabulary_layers(model: nn.Module, size: int) -> dict[str, nn.Module]:
    """The layers to shard, by their paths. A weight is sharded only if all the layers that hold it can be."""
    holders: dict[Tensor, dict[str, nn.Module]] = defaultdict(dict)
    for path, module in model.named_modules(remove_duplicate=False):
        for weight in module.parameters(recurse=False):
            holders[weight][path] = module
    found: dict[str, nn.Module] = {}
    for layer in (layer for end in vocabulary_ends(model) for layer in _inner_layers(end)):
        if _can_shard(layer, size) and all(_can_shard(each, size) for each in holders[_weight(layer)].values()):
            found.update(holders[_weight(layer)])
    return found


def keeping_shards(head: nn.Module) -> AbstractContextManager[None]:
    """A context in which the head, if it is sharded by vocabulary, does not gather its logits."""
    sharded = next((layer for layer in head.modules() if isinstance(layer, _ByVocabulary)), None)
    return nullcontext() if sharded is None else sharded._vocabulary.loss.taking_shards()


def _weight(layer: nn.Module) -> Tensor:
    return cast(Tensor, layer._parameters["weight"])


def _inner_layers(end: Any) -> list[nn.Module]:
    """The layer itself, or those inside PEFT's wrappers that have a row for each token."""
    if "modules_to_save" in end._modules:
        return [layer for each in (end.original_module, *end.modules_to_save.values()) for layer in _inner_layers(each)]
    if "lora_B" in end._modules and not lora_variants(end):
        return [end.base_layer, *end.lora_B.values()]
    return [end]


def _can_shard(layer: nn.Module, size: int) -> bool:
    if isinstance(layer, nn.Embedding):
        forward = type(layer).forward
        # A subclass must leave the look-up to its base, as those do that scale the result.
        looks_up = forward is nn.Embedding.forward or "super" in forward.__code__.co_names
        is_plain = looks_up and not (layer.sparse or layer.scale_grad_by_freq or layer.max_norm)
    else:
        is_plain = type(layer) is nn.Linear
    weight = layer._parameters.get("weight")
    if not is_plain or weight is None or not weight.is_floating_point() or "forward" in vars(layer):
        return False
    return (size - 1) * -(-len(weight) // size) < len(weight)  # No rank is left without a token.


class Vocabulary:
    """One model's sharded vocabulary."""

    def __init__(self, model: nn.Module, exchange: Exchange) -> None:
        self.exchange = exchange
        self.loss = VocabularyLoss(cast(PreTrainedModel, language_model(model)), exchange)
        #: While the model runs, the full weights that its code has read, with and without gradients.
        self.lent: dict[tuple[nn.Module, bool], Tensor] | None = None

    def shard(self, layers: dict[str, nn.Module], shard_weight: Callable[[str, Tensor], nn.Parameter]) -> None:
        """The layers stay the same objects, with their hooks, and tied weights stay tied."""
        full, shards = {path: _weight(layer) for path, layer in layers.items()}, dict[Tensor, nn.Parameter]()
        for path, layer in layers.items():
            layer.weight = shards.setdefault(full[path], shard_weight(f"{path}.weight", full[path]))
            if not isinstance(layer, _ByVocabulary):
                layer.__class__ = _sharded_class(cast(type, type(layer)))
                vars(layer).update(_vocabulary=self, _tokens=len(full[path]))

    def lend_full_weights(self, model: nn.Module) -> None:
        """Give the full weight to code that reads `.weight` while the model runs, as TRL's chunked loss does.

        These hooks must be the innermost, since those of full sharding look for the parameters.
        """
        for module in {model, language_model(model) or model}:
            module.register_forward_pre_hook(self._enter)
            module.register_forward_hook(self._leave, prepend=True, always_call=True)

    def _enter(self, module: nn.Module, inputs: object) -> None:
        self.lent = {}

    def _leave(self, module: nn.Module, inputs: object, output: object) -> None:
        self.lent = None


class _ByVocabulary(nn.Module):
    _vocabulary: Vocabulary
    _tokens: int

    @eager
    def forward(self, *args: object, **keywords: object) -> object:
        with replaced(self, weight=_weight(self)):  # The layer's own code gets the shard.
            return super().forward(*args, **keywords)

    def __getattr__(self, name: str) -> Any:
        # A pipeline empties the weights of other stages.
        if name != "weight" or (lent := self._vocabulary.lent) is None or not _weight(self).numel():
            return super().__getattr__(name)
        return self._full_weight(lent)

    @eager
    def _full_weight(self, lent: dict[tuple[nn.Module, bool], Tensor]) -> Tensor:
        exchange, key = self._vocabulary.exchange, (self, torch.is_grad_enabled())
        if key not in lent:
            shard = padded(local(_weight(self)), -2, exchange.width(self._tokens))
            lent[key] = exchange.gather(shard, -2, self._tokens)
        return lent[key]


class _Lookup(nn.Embedding):
    _vocabulary: Vocabulary
    _tokens: int

    def forward(self, input: Tensor) -> Tensor:
        exchange = self._vocabulary.exchange
        indices, is_own = own_indices(input, self._tokens, exchange)
        rows = functional.embedding(indices, local(self.weight))
        if self.padding_idx is not None:  # Its row gets no gradient. Which row that is differs between the ranks.
            rows = torch.where((input == self.padding_idx).unsqueeze(-1), rows.detach(), rows)
        return exchange.sum(torch.where(is_own.unsqueeze(-1), rows, 0))


class _Head(nn.Linear):
    """Its bias is replicated, since it is small and BERT ties it to a module that is not a layer."""

    _vocabulary: Vocabulary
    _tokens: int

    def forward(self, input: Tensor) -> Any:
        exchange, weight = self._vocabulary.exchange, local(self.weight)
        bias = None if self.bias is None else exchange.shard(self.bias, -1)[: len(weight)]
        own = padded(functional.linear(exchange.for_shards(input), weight, bias), -1, exchange.width(self._tokens))
        logits = ShardedActivation(own, VOCABULARY, self._tokens, exchange)
        return logits if self._vocabulary.loss.takes_shards_of(self) else logits.gathered()


@cache
def _sharded_class(kind: type) -> type[nn.Module]:
    """A subclass of `kind` whose `super().forward` is the sharded one."""
    base = _Head if kind is nn.Linear else _Lookup
    own = () if kind in (nn.Linear, nn.Embedding) else (kind,)
    return type(kind.__name__, (_ByVocabulary, *own, base), {"__module__": __name__})
