"""Chooses the type in which FSDP2 gathers each weight. All that uses FSDP2's private state is here.

`MixedPrecisionPolicy.param_dtype` would not do. It holds for every pass, while a probe needs fp32, and for every
weight, while autocast leaves norms and embeddings alone and packed weights must never be cast.
"""

from collections.abc import Callable, Collection
from functools import partial
from types import MethodType
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn import functional

_MULTIPLYING = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_CAST_BY_AUTOCAST = (torch.float32, torch.bfloat16, torch.float16)
#: What FSDP2 makes at the first gather, in that gather's type, and then reuses.
_BUFFERS = ("all_gather_outputs", "_unsharded_param")


def autocast_matrices(model: nn.Module) -> set[str]:
    """Name the matrices that autocast would round anyway, and those of experts, which are most of their model."""
    kept = {
        name
        for module in model.modules()
        for declared in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
        for name in getattr(module, declared, None) or ()
    }
    return {
        name
        for path, layer in model.named_modules()
        for name, weight in layer.named_parameters(path, recurse=False)
        if _is_multiplied(layer, weight) and not any(f".{each}." in f".{name}." for each in kept)
    }


def _is_multiplied(layer: nn.Module, weight: nn.Parameter) -> bool:
    if hasattr(weight, "quant_state") or weight.dtype not in _CAST_BY_AUTOCAST:
        return False
    is_linear = isinstance(layer, _MULTIPLYING) or type(layer).__name__ == "Conv1D"  # GPT-2's transposed Linear.
    is_stack_of_experts = weight.ndim == 3 and "Experts" in type(layer).__name__
    return is_stack_of_experts or (is_linear and weight.ndim > 1)


def widen_outside_autocast(layer: nn.Module) -> None:
    """Let a model turn autocast off around a linear layer, as a router may, whatever type it was gathered in."""
    # Not hooks, for which torch.compile would make another graph in each block.
    if type(layer).forward is nn.Linear.forward:
        vars(layer).setdefault("forward", MethodType(_widening_forward, layer))


def _widening_forward(layer: nn.Linear, input: torch.Tensor) -> torch.Tensor:
    is_usual = input.dtype == layer.weight.dtype or torch.is_autocast_enabled(input.device.type)
    return functional.linear(input, layer.weight if is_usual else layer.weight.to(input.dtype), layer.bias)


class GatheredWeights:
    """The weights of one unit of FSDP2. Of those, the sharded `matrices` may be gathered in another type."""

    def __init__(self, unit: nn.Module, matrices: Collection[torch.Tensor]) -> None:
        self._unit = cast(FSDPModule, unit)
        self._group = group = self._unit._get_fsdp_state()._fsdp_param_group
        self._weights: list[Any] = group.fsdp_params if group else []
        #: For each matrix, the buffers of the types that are not in use. A pending backward pass may need them.
        self._spare: dict[Any, dict[torch.dtype | None, dict[str, object]]] = {
            each: {} for each in self._weights if each.sharded_param in matrices
        }
        self.dtype: torch.dtype | None = None
        self._expects_gradients = False
        if group:
            vars(group)["post_backward"] = partial(self._reduce_gradients, group.post_backward)

    def gather_in(self, dtype: torch.dtype | None) -> None:
        """Gather the matrices in `dtype` from now on, or with `None` in their own type."""
        if dtype == self.dtype:
            return
        self._unit.reshard()
        self.dtype = dtype
        for weight, spare in self._spare.items():
            attributes = vars(weight)
            spare[weight.param_dtype] = {name: attributes.pop(name) for name in _BUFFERS if name in attributes}
            weight.param_dtype = None if dtype == weight.orig_dtype else dtype
            attributes.update(spare.pop(weight.param_dtype, {"all_gather_outputs": []}))

    def resume_backward_in(self, dtype: torch.dtype | None) -> None:
        """The backward pass has reached a forward pass that gathered in `dtype`."""
        # FSDP2 leaves a unit open whose inputs need no gradient, and would not gather it again.
        if dtype != self.dtype and self._group and self._group._training_state.name == "PRE_BACKWARD":
            self._group.post_backward()
        self.gather_in(dtype)

    def expect_gradients(self) -> None:
        """The backward pass has reached this unit."""
        self._expects_gradients = True

    def _reduce_gradients(self, post_backward: Callable[..., None], *arguments: object) -> None:
        """First give each trained weight a gradient in its own type, of zeros if this rank has computed none.

        FSDP2 reduces only gradients of one type together, and mixes them up unless all ranks have the same ones.
        """
        for weight in self._weights if self._expects_gradients else ():
            if weight.sharded_param.requires_grad and weight.unsharded_accumulated_grad is None:
                gathered = weight.unsharded_param
                computed, gathered.grad = gathered.grad, None
                weight.unsharded_accumulated_grad = (
                    torch.zeros_like(gathered, dtype=weight.orig_dtype)
                    if computed is None
                    else computed.to(weight.orig_dtype)
                )
        self._expects_gradients = False
        post_backward(*arguments)
