"""From finished backward passes to updated weights: average, unscale, clip, step."""

import math
from collections.abc import Sequence

import torch

from anychip.contracts import ModelParallel, Zero1
from anychip.errors import SettingError
from anychip.portable.buckets import in_buckets
from anychip.runtime.parts import Parts
from anychip.runtime.placed_model import PlacedModel

_WHOLE = ModelParallel()
_NEED_WHOLE_WEIGHTS = ("Adafactor", "LBFGS", "Muon")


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
    def finish_gradients(self, parameters: Sequence[torch.Tensor], max_norm: float | None) -> float:
        """Complete and clip the gradients. Returns their norm before clipping, the same in every process."""
        self._average([p for p in parameters if not (p in self._owners and self._owners[p].averages_gradients)])
        for placed in self._models:
            placed.sharding.finish_gradients(placed.model)
        local = {p: self.sharding_of(p).local(p.grad) for p in parameters if p.grad is not None}
        if scale := self._parts.loss_scale:
            _multiply(list(local.values()), 1 / scale.scale)
        norm = self._global_norm(local)
        value = norm.item()
        if max_norm and math.isfinite(value) and value + 1e-6 > max_norm:
            _multiply(list(local.values()), torch.clamp(max_norm / (norm + 1e-6), max=1.0))
        return value

    def _average(self, parameters: list[torch.Tensor]) -> None:
        group = self._parts.groups.data
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        if group.size == 1 or not trainable:
            return
        # A weight that only some processes used needs a gradient in all; one that none used must keep none.
        here = torch.tensor([float(p.grad is not None) for p in trainable], device=self._parts.backend.device)
        gradients = []
        for parameter, used in zip(trainable, group.all_reduce(here).tolist(), strict=True):
            if used:
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                gradients.append(self.sharding_of(parameter).local(parameter.grad))
        in_buckets(gradients, None, lambda flat: group.all_reduce(flat, "mean"))

    def _global_norm(self, local: dict[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        if self._parts.new_model_parallel is None:
            return _norm(list(local.values()))
        world = self._parts.groups.world
        by_copies: dict[int, list[torch.Tensor]] = {}
        for parameter, gradient in local.items():
            by_copies.setdefault(world.size // self.sharding_of(parameter).shard_count(parameter), []).append(gradient)
        squares = torch.zeros((), device=self._parts.backend.device)
        for copies, gradients in by_copies.items():
            squares += _norm(gradients).float().square() / copies
        return world.all_reduce(squares).sqrt()

    def step(self, finite: bool) -> None:
        """Update the weights, unless the step was not finite."""
        if finite:
            self.zero_1.step(self.optimizer)
        if self._parts.loss_scale:
            self._parts.loss_scale.update(finite)


def _norm(gradients: list[torch.Tensor]) -> torch.Tensor:
    return torch.nn.utils.get_total_norm([g.coalesce().values() if g.is_sparse else g for g in gradients])


def _multiply(gradients: list[torch.Tensor], factor: torch.Tensor | float) -> None:
    for gradient in gradients:
        gradient.mul_(factor)
