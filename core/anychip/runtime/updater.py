"""From finished backward passes to updated weights: average, unscale, clip, step."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from anychip.contracts import Collectives, ModelParallel, Zero1
from anychip.errors import SettingError
from anychip.portable.buckets import in_buckets
from anychip.runtime.parts import Parts
from anychip.runtime.placed_model import PlacedModel
from anychip.runtime.processes import require_agreement

_WHOLE = ModelParallel()
_NEED_WHOLE_WEIGHTS = ("Adafactor", "LBFGS", "Muon")


@dataclass(frozen=True)
class Verdict:
    #: The numbers that decide: on the host if `is_read`, else on the device.
    values: torch.Tensor
    is_read: bool

    @cached_property
    def goes_ahead(self) -> bool:
        """Whether the schedule moves on, which it does until a step is known not to be finite."""
        return not self.is_read or all(map(math.isfinite, self.values.tolist()))


class Updater:
    """An optimizer on the runtime's layout."""

    def __init__(self, parts: Parts, models: Sequence[PlacedModel], optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer
        self._parts = parts
        for placed in models:
            placed.follow(optimizer)
        self._owners: dict[torch.Tensor, PlacedModel] = {
            parameter: placed for placed in models for parameter in placed.model.parameters()
        }
        self._models = [placed for placed in models if placed in map(self._owners.get, self.optimized())]
        self._choose_kernels()
        settings = {
            f"the optimizer's {key} in group {number}": len(value) if key == "params" else repr(value)
            for number, group in enumerate(optimizer.param_groups)
            for key, value in group.items()
            if key == "params" or isinstance(value, int | float | tuple)
        }
        require_agreement(parts.groups.world, settings)
        self.zero_1 = parts.new_zero_1() if parts.new_zero_1 else Zero1()
        self.zero_1.shard(optimizer, self._local)

    def optimized(self) -> list[torch.Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def names(self) -> dict[torch.Tensor, str]:
        """Each parameter's name in its model, unless two models would give the same names."""
        if len(self._models) != 1:
            return {}
        return {parameter: name for name, parameter in self._models[0].model.named_parameters()}

    def sharding_of(self, parameter: torch.Tensor) -> ModelParallel:
        return self._owners[parameter].sharding if parameter in self._owners else _WHOLE

    def _local(self, parameter: torch.Tensor) -> torch.Tensor:
        return self.sharding_of(parameter).local(parameter)

    def _choose_kernels(self) -> None:
        parts, kind = self._parts, type(self.optimizer).__name__
        if parts.new_model_parallel and kind in _NEED_WHOLE_WEIGHTS:
            raise SettingError(
                f"{kind} needs whole weight matrices, which tensor parallel and full sharding cut. "
                "Use an element-wise optimizer such as AdamW, or zero_1=True alone."
            )
        off: tuple[str, ...]
        if parts.groups.tensor.size > 1:
            off, reason = ("fused", "foreach"), "its kernels cannot mix cut and whole weights"
        elif not parts.backend.capabilities.fused_optimizers:
            off, reason = ("fused",), f"the {parts.backend.name} backend does not declare it"
        else:
            return
        for group in self.optimizer.param_groups:
            if group.get("fused"):
                parts.plan.record("fused optimizer", False, reason)
            group.update({key: False for key in off if key in group})

    @torch.no_grad()
    def finish_gradients(self, parameters: Sequence[torch.Tensor], max_norm: float | None) -> torch.Tensor:
        """Complete and clip the gradients. Returns their norm before clipping, the same in every process."""
        averaged = set().union(*(placed.take_averaged() for placed in self._models))
        unfinished = [parameter for parameter in parameters if parameter not in averaged]
        average_gradients(unfinished, self._parts.groups.data, self.sharding_of)
        for placed in self._models:
            placed.sharding.finish_gradients(placed.model)
        local = {p: self.sharding_of(p).local(p.grad) for p in parameters if p.grad is not None}
        if scale := self._parts.loss_scale:
            _multiply(list(local.values()), 1 / scale.scale)
        norm = self._global_norm(local)
        if max_norm is not None and max_norm > 0:
            _multiply(list(local.values()), torch.clamp(max_norm / (norm + 1e-6), max=1.0))
        return norm

    def _global_norm(self, local: dict[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        if self._parts.new_model_parallel is None:
            return _norm(list(local.values())).to(self._parts.backend.device, torch.float32)
        world = self._parts.groups.world
        by_copies: dict[int, list[torch.Tensor]] = {}
        for parameter, gradient in local.items():
            by_copies.setdefault(world.size // self.sharding_of(parameter).shard_count(parameter), []).append(gradient)
        squares = torch.zeros((), device=self._parts.backend.device)
        for copies, gradients in by_copies.items():
            squares += _norm(gradients).float().square() / copies
        return world.all_reduce(squares).sqrt()

    def judge(self, *values: torch.Tensor) -> Verdict:
        """Whether the step is finite. This is its one read from the device; a lazy device is not read at all."""
        together = torch.stack(values)
        unread = self._parts.backend.capabilities.lazy and self._parts.loss_scale is None
        return Verdict(together if unread else together.cpu(), is_read=not unread)

    def step(self, verdict: Verdict) -> None:
        """Update the weights, unless the step was not finite."""
        if not verdict.is_read:
            self._masked_step(verdict.values.isfinite().all())
        elif verdict.goes_ahead:
            self.zero_1.step(self.optimizer)
        if self._parts.loss_scale:
            self._parts.loss_scale.update(verdict.goes_ahead)

    @torch.no_grad()
    def _masked_step(self, finite: torch.Tensor) -> None:
        """Steps regardless, and lets the device keep the old values."""

        def on_device() -> list[torch.Tensor]:
            state = [value for entry in self.optimizer.state.values() for value in entry.values()]
            tensors = [weight for weight in self.optimized() if weight.grad is not None] + state
            return [each for each in tensors if isinstance(each, torch.Tensor) and each.device == finite.device]

        before = {tensor: tensor.clone() for tensor in on_device()}
        self.zero_1.step(self.optimizer)
        for tensor in on_device():
            tensor.copy_(torch.where(finite, tensor, before.get(tensor, 0.0)))


def average_gradients(
    parameters: Sequence[torch.Tensor],
    group: Collectives,
    sharding_of: Callable[[torch.Tensor], ModelParallel] = lambda _: _WHOLE,
) -> None:
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    if group.size == 1 or not trainable:
        return
    # A weight that only some processes used needs a gradient in all; one that none used must keep none.
    users = group.sum_numbers([parameter.grad is not None for parameter in trainable])
    gradients = []
    for parameter, used in zip(trainable, users, strict=True):
        if used:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            gradients.append(sharding_of(parameter).local(parameter.grad))
    in_buckets(gradients, lambda flat: group.all_reduce(flat, "mean"))


def _norm(gradients: list[torch.Tensor]) -> torch.Tensor:
    return torch.nn.utils.get_total_norm([g.coalesce().values() if g.is_sparse else g for g in gradients])


def _multiply(gradients: list[torch.Tensor], factor: torch.Tensor | float) -> None:
    # A model with a device map has gradients on several devices.
    for device in {gradient.device for gradient in gradients}:
        there = [gradient for gradient in gradients if gradient.device == device]
        torch._foreach_mul_(there, factor.to(device) if isinstance(factor, torch.Tensor) else factor)
