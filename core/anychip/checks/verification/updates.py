"""One update of the user's optimizer, on copies of the weights, on the device and on the host."""

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from anychip.checks.probe import relative
from anychip.checks.verification.host_weights import host_copy
from anychip.contracts import OptimizerKernel
from anychip.layout.device_scope import on_the_host
from anychip.layout.kernel_step import step_with_kernel
from anychip.layout.placed_model import PlacedModel
from anychip.layout.placed_optimizer import already_placed

_MOST_ELEMENTS = 2**25
#: A warm-up starts at 0, and a small update would be lost in the weights' rounding.
_LEAST_LEARNING_RATE = 0.01
#: A kernel starts at the second step, and its state shows in the third. The factors make the gradients differ.
_KERNEL_STEPS = (1.0, -2.0, 0.5)
#: A usual weight decay is lost beside the update, so a kernel is also tried with one that takes this share a step.
_STRONG_DECAY = 0.1


def update_errors(placed: PlacedModel, optimizer: torch.optim.Optimizer, scale: float) -> dict[str, float]:
    """Each weight's relative error after one update from the gradients in the model, which carry `scale`."""
    errors, real = _errors(placed, optimizer, scale, 0.0), already_placed(optimizer, placed.mesh)
    if real and real.kernel and any(group.get("weight_decay") for group in optimizer.param_groups):
        decayed = _errors(placed, optimizer, scale, _STRONG_DECAY)
        return {name: max(error, decayed[name]) for name, error in errors.items()}
    return errors


def _errors(
    placed: PlacedModel, optimizer: torch.optim.Optimizer, scale: float, least_decay: float
) -> dict[str, float]:
    local, names = placed.sharding.local, _one_of_each_kind(placed, optimizer)
    real = already_placed(optimizer, placed.mesh)
    kernel = real.kernel if real else None
    factors = _KERNEL_STEPS if kernel else (1.0,)

    def as_updated(weight: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
        return local(tensor).detach().to(torch.float32 if real and real.masters.covers(weight) else weight.dtype)

    starts = {weight: as_updated(weight, weight) for weight in names}
    gradients = {weight: as_updated(weight, weight.grad) / scale for weight in names if weight.grad is not None}
    groups = [_magnified(group, least_decay) for group in optimizer.param_groups]
    with placed.backend.exact():
        theirs = _steps(optimizer, groups, kernel, starts, gradients, factors, torch.clone)
        placed.backend.end_step()
    with on_the_host():
        ours = _steps(optimizer, groups, None, starts, gradients, factors, lambda each: host_copy(each).contiguous())
    errors = {}
    for weight, name in names.items():
        rounding = len(factors) * torch.finfo(starts[weight].dtype).eps * float(ours[weight].norm())
        difference = float((host_copy(theirs[weight]) - ours[weight]).norm())
        beyond = 0.0 if difference <= rounding else difference - rounding
        errors[name] = relative(beyond, float((ours[weight] - host_copy(starts[weight])).norm()))
    return errors


def _one_of_each_kind(placed: PlacedModel, optimizer: torch.optim.Optimizer) -> dict[torch.Tensor, str]:
    """Choose one weight of each shape, memory layout and group, since a kernel sees nothing else."""
    groups = {weight: number for number, group in enumerate(optimizer.param_groups) for weight in group["params"]}
    kinds: dict[object, tuple[torch.Tensor, str]] = {}
    room = _MOST_ELEMENTS
    for name, weight in sorted(placed.model.named_parameters(), key=lambda named: named[1].numel()):
        own = placed.sharding.local(weight)
        kind = (groups.get(weight), own.shape, own.stride(), own.dtype)
        if weight in groups and weight.grad is not None and kind not in kinds and 0 < own.numel() <= room:
            kinds[kind] = (weight, name)
            room -= own.numel()
    chosen = dict(kinds.values())
    return {weight: chosen[weight] for weight in placed.model.parameters() if weight in chosen}


def _magnified(group: dict[str, Any], least_decay: float) -> dict[str, Any]:
    if group.get("lr") is None:
        return group
    rate = max(float(group["lr"]), _LEAST_LEARNING_RATE)
    decay = {"weight_decay": max(group["weight_decay"], least_decay / rate)} if group.get("weight_decay") else {}
    return {**group, "lr": rate, **decay}


def _steps(
    optimizer: torch.optim.Optimizer,
    groups: list[dict[str, Any]],
    kernel: OptimizerKernel | None,
    starts: dict[torch.Tensor, torch.Tensor],
    gradients: dict[torch.Tensor, torch.Tensor],
    factors: Sequence[float],
    copied: Callable[[torch.Tensor], torch.Tensor],
) -> dict[torch.Tensor, torch.Tensor]:
    """Step a copy of the optimizer, which has these groups and none of its state or hooks, once for each factor."""
    weights = {weight: nn.Parameter(copied(starts[weight])) for weight in gradients}
    groups = [{**group, "params": [weights[p] for p in group["params"] if p in weights]} for group in groups]
    duplicate = copy.deepcopy(optimizer, {id(optimizer.param_groups): groups, id(optimizer.state): defaultdict(dict)})
    for number, factor in enumerate(factors):
        for weight, gradient in gradients.items():
            weights[weight].grad = copied(gradient).mul_(factor)
        if kernel and number:
            step_with_kernel(kernel, duplicate, duplicate.step, is_first_step=lambda weight: False)
        else:
            duplicate.step()
    return {weight: moved.detach() for weight, moved in weights.items()}
