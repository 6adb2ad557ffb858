"""Full sharding on FSDP2: each block's weights are gathered just for its own computation."""

from functools import partial

import torch
import xxhash
from torch import nn
from torch.autograd.graph import register_multi_grad_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method
from torch.utils._pytree import tree_leaves

from anychip.contracts import Collectives
from anychip.errors import SettingError
from anychip.portable.blocks import untied_blocks


class FullShard:
    """Applies FSDP2 to a model, and handles parameters that only some ranks use.

    FSDP2 mixes up gradients unless all ranks have them for the same parameters. So an unused parameter gets a zero
    gradient during backward, which is dropped afterwards if no rank used the parameter.
    """

    def __init__(self, model: nn.Module, mesh: DeviceMesh, group: Collectives) -> None:
        self._group = group
        self._used: set[str] = set()
        self._hooked: set[torch.Tensor] = set()
        self._calls: list[int] = []
        self._gathered: dict[int, list[torch.Tensor]] = {}
        self.blocks = list(untied_blocks(model).values())
        unassigned = {weight: name for name, weight in model.named_parameters()}
        units = [
            (unit, {unassigned.pop(weight): weight for weight in unit.parameters() if weight in unassigned})
            for unit in (*self.blocks, model)
        ]
        for _, weights in units:
            _require_shardable(weights)
        for number, (unit, weights) in enumerate(units):
            original = type(unit)
            fully_shard(unit, mesh=mesh, reshard_after_forward=True)
            # transformers goes by class names, to shift labels and to write `architectures`.
            type(unit).__name__ = original.__name__
            unit.register_forward_pre_hook(partial(self._before_forward, model, number, list(weights)))
            unit.register_forward_hook(partial(self._after_forward, number))
        if hasattr(model, "generate"):
            register_fsdp_forward_method(model, "generate")

    def _before_forward(self, model: nn.Module, number: int, names: list[str], *_: object) -> None:
        if not torch.is_grad_enabled():
            return
        self._calls.append(number)
        weights = {name: weight for name in names if (weight := model.get_parameter(name)).requires_grad}
        self._gathered[number] = list(weights.values())
        for name, weight in weights.items():
            if weight not in self._hooked:
                self._hooked.add(weight)
                weight.register_hook(partial(self._note_use, name))

    def _note_use(self, name: str, gradient: torch.Tensor) -> None:
        self._used.add(name)

    def _after_forward(self, number: int, unit: nn.Module, inputs: object, output: object) -> None:
        def give_all_a_gradient(_: object) -> None:
            for weight in self._gathered[number]:
                weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad

        if outputs := [leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]:
            register_multi_grad_hook(outputs, give_all_a_gradient, mode="any")

    def finish_gradients(self, model: nn.Module) -> None:
        """Refuse a step in which the ranks ran different blocks, and drop the gradients that no rank computed."""
        weights = dict(model.named_parameters())
        # One reduction, whose size does not depend on the ranks, gives the greatest and the least digest too.
        digest = xxhash.xxh32_intdigest(repr(self._calls).encode())
        own = torch.tensor([digest, -digest, *(name in self._used for name in weights)], device="cpu")
        greatest, negated_least, *used = self._group.all_reduce(own, "max").tolist()
        self._calls, self._used = [], set()
        if greatest != -negated_least:
            raise SettingError(
                "The ranks ran different blocks of the model, as layer drop or a head for each task does, and "
                "fully_shard needs them to run the same. No weight has changed in this step. Use zero_1=True."
            )
        for weight, is_used in zip(weights.values(), used, strict=True):
            if not is_used:
                weight.grad = None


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
