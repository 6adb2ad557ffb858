"""Applies a tensor-parallel plan to a model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import cast

import torch
from torch import nn

from anychip.attributes import replaced
from anychip.contracts import ModelParallel, ShardingContext
from anychip.errors import SettingError
from anychip.portable.blocks import lora_variants
from anychip.portable.buckets import in_buckets
from anychip.portable.context_parallel import ContextParallel
from anychip.portable.tensor.block_list import find_block_list
from anychip.portable.tensor.exchange import Exchange
from anychip.portable.tensor.key_value_heads import Replication, SummedCopies
from anychip.portable.tensor.layers import RunningBlock, ShardedLinear, sharded_dims
from anychip.portable.tensor.rearrangement import Rearrangement, rearrange
from anychip.portable.tensor.sequence import ALTERNATIVE, SequenceParallel
from anychip.portable.tensor.vocabulary import Vocabulary, vocabulary_ends, vocabulary_layers, vocabulary_reader
from anychip.portable.tensor_plans import LINEAR_STYLES, SUMMED, TensorPlan, resolve, unwrap_adapter

_LEAVE_OUTPUT_SHARDED = ("colwise", "colwise_qkv")
# Attention modules reshape their projections by these, so they must count this rank's heads only.
_HEAD_ATTRIBUTES = ("num_attention_heads", "num_heads", "num_key_value_heads", "all_head_size", "split_size")


class TensorParallel(ModelParallel):
    """The base of tensor parallel on DTensor and on plain tensors: applies the plan, and completes the gradients."""

    reads_shards = True

    def __init__(self, context: ShardingContext) -> None:
        self._backend, self._request, self._plan = context.backend, context.request, context.plan
        self._groups, self._group = context.groups, context.groups.tensor
        self._context, self._exchange, self._running = context, Exchange(self._group), RunningBlock()
        #: Among how many ranks sequence parallel divides the hidden states between the blocks.
        self.sequence_shards = 1
        self._vocabulary: Vocabulary | None = None
        #: How many copies there are of each replicated key-value head, by the placed weight.
        self._copies: dict[torch.Tensor, int] = {}
        self._rearranged: dict[str, Rearrangement] = {}
        self._summed_prefixes: tuple[str, ...] = ()
        self._sharded_prefixes: tuple[str, ...] = ()
        self._gradients_compared = False
        self._context_parallel = ContextParallel(context) if context.groups.context.size > 1 else None

    def shard(self, model: nn.Module) -> None:
        self._shard_modules(model)
        self._finish_sharding(model)

    def shard_from(self, model: nn.Module, read: Callable[[str], torch.Tensor]) -> None:
        self._shard_modules(model)
        for name, weight in model.named_parameters():
            if weight.is_meta:
                own = self.scatter(name, read(name), weight).clone(memory_format=torch.contiguous_format)
                # The parameter stays the same object, so that ties and FSDP2 keep hold of it.
                torch.utils.swap_tensors(weight, nn.Parameter(own, weight.requires_grad))
        self._finish_sharding(model)

    def _shard_modules(self, model: nn.Module) -> None:
        if self._context_parallel:
            self._context_parallel.probe(model)
        if self._group.size > 1:
            self._shard_tensors(model)
        if self._context_parallel:
            self._context_parallel.apply(model)

    def _finish_sharding(self, model: nn.Module) -> None:
        self._place(model)
        changed = ((weight, self._rearranged.get(name)) for name, weight in model.named_parameters())
        self._copies = {weight: change.copies for weight, change in changed if change}
        if self._vocabulary:
            self._vocabulary.lend_full_weights(model)

    @contextmanager
    def loss_only(self) -> Iterator[None]:
        with (
            self._context_parallel.loss_only() if self._context_parallel else nullcontext(),
            replaced(self._vocabulary.loss, loss_only=True) if self._vocabulary else nullcontext(),
        ):
            yield

    def _place(self, model: nn.Module) -> None:
        self._backend.place(model)

    def _shard_weight(self, name: str, full: torch.Tensor, dim: int) -> torch.Tensor:
        """Return what this rank is to hold of a weight."""
        raise NotImplementedError

    def _sharded_parameter(self, name: str, full: torch.Tensor, dim: int = 0) -> nn.Parameter:
        return nn.Parameter(self._shard_weight(name, full.detach(), dim), full.requires_grad)

    def _shard_tensors(self, model: nn.Module) -> None:
        request = self._request
        plan = resolve(model, request.tensor_parallel_plan, self._group.size, request.kv_size_multiplier)
        sequence = self._choose_sequence_parallel(model, plan)
        taken = self._shard_vocabulary(model) if request.tensor_parallel_plan is None else ()
        layers = self._shard_layers(model, plan, taken)
        if sequence:
            self._shard_sequence(sequence, [model.get_submodule(path) for path in layers])

    def _choose_sequence_parallel(self, model: nn.Module, plan: TensorPlan) -> SequenceParallel | None:
        if not self._request.sequence_parallel:
            return None
        if not isinstance(found := find_block_list(model, plan.styles), str):
            self.sequence_shards = self._group.size
            return SequenceParallel(found, self._exchange, self._running)
        if self._request.sequence_parallel is True:
            raise SettingError(f"sequence_parallel cannot serve {type(model).__name__}, since {found}. {ALTERNATIVE}")
        self._plan.record("sequence shards", 1, f"sequence parallel is not used, since {found}")
        return None

    def _shard_sequence(self, sequence: SequenceParallel, layers: list[nn.Module]) -> None:
        unsharded = sequence.apply(layers)
        rest = f"; every rank runs these on the full sequence: {', '.join(unsharded)}" if unsharded else ""
        self._plan.record("sequence shards", self.sequence_shards, f"between the sharded layers of the blocks{rest}")

    def _shard_vocabulary(self, model: nn.Module) -> tuple[str, ...]:
        """Returns the prefixes of the modules that the model's own plan must leave alone."""
        if self._request.shard_vocabulary == "auto" and (reader := vocabulary_reader(model)):
            remedy = "shard_vocabulary=True shards them all the same"
            self._plan.record("vocabulary shards", 1, f"{reader} may read the embeddings; {remedy}")
            return ()
        layers = vocabulary_layers(model, self._group.size) if self._request.shard_vocabulary else {}
        ends = vocabulary_ends(model)
        if layers:
            self._vocabulary = Vocabulary(model, self._exchange)
            self._vocabulary.shard(layers, self._sharded_parameter)
            self._sharded_prefixes += tuple(f"{path}.weight" for path in layers)
            loss = "; the loss too, where only that is read" if self._vocabulary.loss.applies else ""
            self._plan.record("vocabulary shards", self._group.size, f"of {', '.join(layers)}{loss}")
            ends = [end for end in ends if not set(layers.values()).isdisjoint(end.modules())]
        elif self._request.shard_vocabulary:
            self._plan.record("vocabulary shards", 1, "the model has no plain token embeddings or head")
            return ()
        return tuple(f"{path}." for path, module in model.named_modules() if module in ends)

    def _shard_layers(self, model: nn.Module, plan: TensorPlan, taken: tuple[str, ...]) -> list[str]:
        """Shard the plan's linear layers, and return their paths."""
        size, summed_copies = self._group.size, cache(partial(SummedCopies, context=self._context))
        styles = {name: style for name, style in plan.styles.items() if not f"{name}.".startswith(taken)}
        linear = {name: style for name, style in styles.items() if style in LINEAR_STYLES}
        layers = {path: name for name, style in linear.items() for path in _layers_to_shard(model, name, style)}
        for path, name in layers.items():
            style, how = linear[name], plan.replicated.get(name, Replication())
            trainable = {leaf: p.requires_grad for leaf, p in model.get_submodule(path).named_parameters()}
            self._rearranged.update(
                rearrange(model, path, size if style == "colwise_qkv" else 1, how.heads, how.copies)
            )
            self._shard_linear(model, path, style, summed_copies(how) if how.copies > 1 else None)
            for leaf, parameter in model.get_submodule(path).named_parameters():
                parameter.requires_grad_(trainable[leaf])
        copies = {name.rpartition(".")[0]: how.copies for name, how in plan.replicated.items()}
        for parent in {name.rpartition(".")[0] for name, style in linear.items() if style in _LEAVE_OUTPUT_SHARDED}:
            _count_own_heads(model.get_submodule(parent), size, copies.get(parent, 1))
        self._sharded_prefixes += tuple(f"{path}." for path in layers)
        self._summed_prefixes = tuple(f"{name}." for name in styles if name not in linear)
        left = [name for name in plan.unsharded if not f"{name}.".startswith(taken)]
        rest = f"; left unsharded (tied, or not supported): {', '.join(left)}" if left else ""
        self._plan.record("layers cut", len(linear), f"by {plan.source}{rest}")
        if copies:
            self._plan.record(
                "key-value copies", max(copies.values()), f"of each head, to spread them over {size} ranks"
            )
        return list(layers)

    def _shard_linear(self, model: nn.Module, path: str, style: str, copies: SummedCopies | None) -> None:
        layer, dims = cast(nn.Linear, model.get_submodule(path)), sharded_dims(style)
        sharded = ShardedLinear(layer, style, self._exchange, self._running, copies)
        for name, full in layer.named_parameters():
            setattr(
                sharded, name, self._sharded_parameter(f"{path}.{name}", full, dims[name]) if name in dims else full
            )
        model.set_submodule(path, sharded)

    def _arranged(self, name: str, full: torch.Tensor) -> torch.Tensor:
        return self._rearranged[name].apply(full) if name in self._rearranged else full

    def _as_saved(self, name: str, full: torch.Tensor) -> torch.Tensor:
        return self._rearranged[name].undo(full) if name in self._rearranged else full

    def finish_gradients(self, model: nn.Module) -> None:
        if self._group.size == 1:
            return
        gradients = {
            name: self.local(weight.grad)
            for name, weight in model.named_parameters()
            if weight.grad is not None and not name.startswith(self._sharded_prefixes)
        }
        parts = [gradient for name, gradient in gradients.items() if name.startswith(self._summed_prefixes)]
        in_buckets(parts, self._group.all_reduce)
        if not self._gradients_compared and self._backend.capabilities.real_results:
            self._gradients_compared = True
            self._compare_replicas(gradients)

    def _compare_replicas(self, gradients: dict[str, torch.Tensor]) -> None:
        """Refuse a plan that misses a weight inside a sharded block, which would train on part of its gradient."""
        own = [gradient.float().norm() for gradient in gradients.values()]
        norms = torch.stack(own).cpu() if own else torch.zeros(0)
        everyone = torch.stack(self._group.all_gather_object(norms))
        differs = everyone.amax(0) - everyone.amin(0) > 1e-2 * everyone.amax(0) + 1e-6 * norms.norm()
        found = [name for name, wrong in zip(gradients, differs, strict=True) if wrong]
        if names := sorted(set().union(*self._groups.world.all_gather_object(found))):
            raise SettingError(
                f"Under this tensor-parallel plan, the ranks disagree on the gradient of {names[0]!r}, which "
                f"each holds unsharded. If it acts on sharded activations, give its module the style {SUMMED!r} in "
                "tensor_parallel_plan."
            )


def _count_own_heads(module: nn.Module, size: int, copies: int) -> None:
    attributes = vars(module)
    if copies > 1:
        attributes["num_key_value_groups"] //= copies
        if "num_key_value_heads" in attributes:
            attributes["num_key_value_heads"] *= copies
    # Older attention code reshapes its output by the hidden size.
    for attribute in (*_HEAD_ATTRIBUTES, *(["hidden_size"] if "num_heads" in vars(module) else [])):
        if isinstance(count := vars(module).get(attribute), int):
            setattr(module, attribute, count // size)


def _layers_to_shard(model: nn.Module, name: str, style: str) -> list[str]:
    """Name the layer itself or, under LoRA, its base and the half of each adapter that is on the sharded side."""
    module = model.get_submodule(name)
    if unwrap_adapter(module) is module:
        return [name]
    if not hasattr(module, "lora_A") or lora_variants(module):
        raise SettingError(
            f"Tensor parallel supports plain LoRA, and {name!r} has another kind of adapter. "
            "Use plain LoRA, or fully_shard=True."
        )
    half = "lora_B" if style.startswith("colwise") else "lora_A"
    return [f"{name}.base_layer", *(f"{name}.{half}.{adapter}" for adapter in getattr(module, half))]
