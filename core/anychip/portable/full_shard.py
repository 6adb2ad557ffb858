"""Full sharding on FSDP2: each block's weights are gathered just for its own computation."""

from collections.abc import Callable
from functools import partial
from typing import cast

import torch
import torch.distributed as dist
import xxhash
from torch import nn
from torch.autograd.graph import register_multi_grad_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.utils._pytree import tree_leaves

from anychip.contracts import ShardingContext
from anychip.errors import SettingError
from anychip.portable.autocast import autocast_dtype
from anychip.portable.blocks import has_layer_drop, own_blocks
from anychip.portable.gathered_weights import GatheredWeights, autocast_matrices, widen_outside_autocast
from anychip.portable.gloo_shards import exchange_directly
from anychip.portable.quantised import keeping_quantisation


class FullShard:
    """Applies FSDP2 to a model, and handles autocast and parameters that only some ranks use.

    Under autocast a block's matrices are gathered in autocast's type. Otherwise it would make rounded copies, and keep
    those of the full model for backward. An unused parameter gets a zero gradient during backward, which is dropped
    afterwards if no rank used the parameter.
    """

    def __init__(self, model: nn.Module, mesh: DeviceMesh, context: ShardingContext) -> None:
        self._group, self._device_type = context.groups.replicas, mesh.device_type
        self._used: set[str] = set()
        self._hooked: set[torch.Tensor] = set()
        self._calls: list[int] = []
        self._gathered: dict[nn.Module, GatheredWeights] = {}
        self.blocks = list(own_blocks(model).values())
        units, matrices = _weights_by_unit(model, self.blocks), autocast_matrices(model)
        offload, empty = _offload_policy(context), {weight for weight in model.parameters() if not weight.numel()}
        for module in model.modules():
            if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                module.sparse = False  # FSDP2 reduces only dense gradients.
        with keeping_quantisation(model):
            for unit, names in units.items():
                _shard(unit, mesh, offload, [model.get_parameter(name) for name in names], empty)
        for number, (unit, names) in enumerate(units.items()):
            self._gathered[unit] = GatheredWeights(unit, {model.get_parameter(n) for n in matrices.intersection(names)})
            unit.register_forward_pre_hook(partial(self._note_call, model, number, names))
            unit.register_forward_hook(self._after_forward)
        for name in matrices.difference(units[model]):
            widen_outside_autocast(model.get_submodule(name.rpartition(".")[0]))
        # Prepended, to come before FSDP2 gathers.
        for block in self.blocks:
            block.register_forward_pre_hook(self._follow_autocast, prepend=True)
        model.register_forward_hook(self._keep_types_for_backward, prepend=True)
        if has_layer_drop(model):
            for number, block in enumerate(self.blocks):
                block.register_forward_pre_hook(partial(self._require_same_place, number), prepend=True)
            model.register_forward_hook(partial(self._require_same_place, len(self.blocks)), prepend=True)
        if hasattr(model, "generate"):
            register_fsdp_forward_method(model, "generate")

    def _require_same_place(self, number: int, module: nn.Module, *_: object) -> None:
        """Ranks that have dropped different blocks would abort or hang before the step could be refused."""
        if module.training and len(set(self._group.all_gather_object(number))) > 1:
            raise _different_blocks()

    def _follow_autocast(self, block: nn.Module, inputs: object) -> None:
        self._gathered[block].gather_in(autocast_dtype(self._device_type))

    def _keep_types_for_backward(self, model: nn.Module, inputs: object, output: object) -> None:
        """A pass in another precision may come between this one and its backward pass."""
        dtypes = {weights: weights.dtype for weights in self._gathered.values()}

        def restore() -> None:
            for weights, dtype in dtypes.items():
                weights.resume_backward_in(dtype)

        _before_backward(output, restore)

    def _note_call(self, model: nn.Module, number: int, names: list[str], *_: object) -> None:
        if not torch.is_grad_enabled():
            return
        self._calls.append(number)
        for name in names:
            if (weight := model.get_parameter(name)).requires_grad and weight not in self._hooked:
                self._hooked.add(weight)
                # Not `register_hook`, which torch 2.9 loses if a recomputed autograd function saves the weight.
                weight.register_post_accumulate_grad_hook(partial(_note_use, self._used, name))

    def _after_forward(self, unit: nn.Module, inputs: object, output: object) -> None:
        _before_backward(output, self._gathered[unit].expect_gradients)

    def finish_gradients(self, model: nn.Module) -> None:
        """Refuse a step in which the ranks ran different blocks, and drop the gradients that no rank computed."""
        weights = dict(model.named_parameters())
        # One reduction, whose size does not depend on the ranks, gives the greatest and the least digest too.
        digest = xxhash.xxh32_intdigest(repr(self._calls).encode())
        own = torch.tensor([digest, -digest, *(name in self._used for name in weights)], device="cpu")
        greatest, negated_least, *used = self._group.all_reduce(own, "max").tolist()
        self._calls.clear()
        self._used.clear()
        if greatest != -negated_least:
            raise _different_blocks()
        for weight, is_used in zip(weights.values(), used, strict=True):
            if not is_used:
                weight.grad = None


def _different_blocks() -> SettingError:
    return SettingError(
        "The ranks ran different blocks of the model, as layer drop or a head for each task does, and "
        "fully_shard needs them to run the same. No weight has changed in this step. Use zero_1=True."
    )


def _note_use(used: set[str], name: str, weight: torch.Tensor) -> None:
    """It must not lead to the model, since the garbage collector cannot see a cycle through such a hook."""
    used.add(name)


def _before_backward(output: object, action: Callable[[], None]) -> None:
    if outputs := [leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]:
        register_multi_grad_hook(outputs, lambda _: action(), mode="any")


def _weights_by_unit(model: nn.Module, blocks: list[nn.Module]) -> dict[nn.Module, list[str]]:
    """Name the weights of each block, and then the rest. Refuses those that FSDP2 cannot shard."""
    unassigned, units = {weight: name for name, weight in model.named_parameters() if weight.numel()}, {}
    for unit in (*blocks, model):
        weights = {unassigned.pop(weight): weight for weight in unit.parameters() if weight in unassigned}
        _require_shardable(weights)
        units[unit] = list(weights)
    return units


def _offload_policy(context: ShardingContext) -> OffloadPolicy:
    if context.request.offload != "parameters":
        return OffloadPolicy()
    if context.groups.tensor.size > 1:
        raise SettingError(
            "offload='parameters' cannot be combined with tensor_parallel_size, which sums gradients on the device. "
            "Use offload='optimizer', or drop tensor_parallel_size."
        )
    return CPUOffloadPolicy(pin_memory=context.backend.capabilities.pinned_memory)


def _shard(
    unit: nn.Module, mesh: DeviceMesh, offload: OffloadPolicy, weights: list[nn.Parameter], empty: set[nn.Parameter]
) -> None:
    """The `empty` weights are those of a pipeline's other stages."""
    # A sum over many ranks in half precision would lose the small terms.
    is_half = any(weight.requires_grad and weight.element_size() < 4 for weight in weights)
    precision, original = MixedPrecisionPolicy(reduce_dtype=torch.float32 if is_half else None), type(unit)
    fully_shard(
        unit, mesh=mesh, reshard_after_forward=True, mp_policy=precision, offload_policy=offload, ignored_params=empty
    )
    if mesh.device_type == "cpu" and "gloo" in dist.get_backend(mesh.get_group("data")):
        exchange_directly(cast(FSDPModule, unit))
    # transformers goes by class names, to shift labels and to write `architectures`.
    type(unit).__name__ = original.__name__


def _require_shardable(weights: dict[str, nn.Parameter]) -> None:
    trained = {weight.dtype: name for name, weight in weights.items() if weight.requires_grad}
    if len(trained) > 1:
        examples = " and ".join(f"{name!r} in {dtype}" for dtype, name in trained.items())
        raise SettingError(f"fully_shard cannot train {examples} together. Cast the trained weights to one type.")
    for name, weight in weights.items():
        if weight.ndim == 0:
            raise SettingError(
                f"fully_shard cannot shard the scalar {name!r}. Give it the shape (1,), or use zero_1=True."
            )


def reshard(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
