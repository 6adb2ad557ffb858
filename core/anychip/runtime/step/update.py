"""From finished backward passes to updated weights: average, unscale, clip, step."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from anychip.contracts import Backend, Collectives
from anychip.layout.mixed_precision import HALF_PRECISION, MixedPrecision
from anychip.layout.optimizer_kinds import optimized_weights
from anychip.layout.placed_optimizer import PlacedOptimizer
from anychip.layout.running_statistics import RunningStatistics
from anychip.portable.buckets import in_buckets
from anychip.portable.step_hooks import has_step_hooks


@dataclass(frozen=True)
class StepVerdict:
    """Whether a step is finite."""

    #: The numbers that decide: on the host if `is_read`, else on the device.
    values: torch.Tensor
    is_read: bool

    @cached_property
    def goes_ahead(self) -> bool:
        """Whether the schedule moves on, which it does until a step is known not to be finite."""
        return not self.is_read or all(map(math.isfinite, self.values.tolist()))


class Updater:
    def __init__(self, placed: PlacedOptimizer, backend: Backend, precision: MixedPrecision) -> None:
        self._placed, self._mesh = placed, placed.mesh
        self._backend = backend
        self._precision, self._loss_scale = precision, precision.loss_scale

    def sliced_weights(self) -> list[torch.Tensor]:
        """The trained weights of whose gradients ZeRO-1 needs only a slice on each rank."""
        weights = optimized_weights(self._placed.optimizer) if self._mesh.new_zero_1 else ()
        return [weight for weight in weights if weight.requires_grad and self._placed.zero_1.reduces(weight)]

    @property
    def gradient_reader(self) -> str | None:
        """What of the optimizer's may read the full gradients."""
        return "the optimizer's step hooks" if has_step_hooks(self._placed.optimizer) else None

    @torch.no_grad()
    def finish_gradients(
        self, weights: Sequence[torch.Tensor], max_norm: float | None, *, in_full: bool = False
    ) -> torch.Tensor:
        """Complete and clip the gradients. Returns their norm before clipping, which is the same on every rank.

        `weights` has each weight once. Unless the gradients are wanted `in_full`, ZeRO-1 may complete only this rank's
        slices.
        """
        slices = self._average(weights, in_full or bool(self.gradient_reader))
        exact = self._exact_gradients()
        if self._mesh.shards_models or slices:
            local = self._local_gradients(weights) | slices
            gradients, norm = list(local.values()), self._global_norm(local, slices)
        else:
            gradients = [gradient for weight in weights if (gradient := weight.grad) is not None]
            norm = _norm(gradients).to(self._backend.device, torch.float32)
        gradients += exact.values()
        if self._loss_scale:
            _multiply(gradients, 1 / self._loss_scale.scale)
            norm = norm / self._loss_scale.scale
        # A norm on the host can be read for nothing, which may save a pass over all the gradients.
        if max_norm is not None and max_norm > 0 and not (norm.is_cpu and norm.item() + 1e-6 <= max_norm):
            _multiply(gradients, torch.clamp(max_norm / (norm + 1e-6), max=1.0))
        for rounded, gradient in exact.items():
            rounded.copy_(gradient)
        return norm

    def _average(self, weights: Sequence[torch.Tensor], in_full: bool) -> dict[torch.Tensor, torch.Tensor]:
        """Average what backward has not. Returns this rank's slices of the gradients that are right only there."""
        models, zero_1, group = self._placed.models, self._placed.zero_1, self._mesh.replicas
        averaged = set().union(*(placed.take_averaged() for placed in models))
        sliced = [weight for weight in self.sliced_weights() if weight not in averaged]
        if sliced and self._mesh.world.sum_numbers([in_full])[0]:  # A callback or a hook may be on one rank alone.
            sliced = []
        averaged.update(sliced)
        if group.size > 1:
            average_gradients([each for each in weights if each not in averaged], group, self._placed.masters.local)
        used = _fill_in_gradients(sliced, group)
        for placed in models:
            placed.sharding.finish_gradients(placed.model)
        if self._mesh.pipeline.size > 1:  # A weight may have got its gradient from another stage.
            used = _fill_in_gradients(sliced, group)
        if used:
            zero_1.reduce_gradients(used)
        return {weight: zero_1.gradient_slice(weight) for weight in used}

    def _local_gradients(self, weights: Sequence[torch.Tensor]) -> dict[torch.Tensor, torch.Tensor]:
        sharding_of = self._placed.sharding_of
        return {weight: sharding_of(weight).local(weight.grad) for weight in weights if weight.grad is not None}

    def _exact_gradients(self) -> dict[torch.Tensor, torch.Tensor]:
        """Copy to fp32 the scaled gradients of this rank's master weights. Returns the copy of each local tensor."""
        masters, zero_1 = self._placed.masters, self._placed.zero_1
        scaled = masters.covered() if self._loss_scale else []
        held = {
            weight: zero_1.gradient_slice(weight) if zero_1.reduces(weight) else torch.as_tensor(weight.grad)
            for weight in scaled
            if zero_1.holder(weight) in (None, self._mesh.replicas.rank)
        }
        exact = masters.exact_gradients = {weight: gradient.float() for weight, gradient in held.items()}
        return {masters.local(weight, held[weight]): masters.local(weight, exact[weight]) for weight in held}

    def _global_norm(self, local: dict[torch.Tensor, torch.Tensor], sliced: Collection[torch.Tensor]) -> torch.Tensor:
        world, stages, stages_of = self._mesh.world, range(self._mesh.pipeline.size), self._placed.stages_of()
        by_copies: dict[int, list[torch.Tensor]] = {}
        for weight, gradient in local.items():
            in_a_stage = self._mesh.tensor.size if weight in sliced else world.size // len(stages)
            holders = in_a_stage * len(stages_of.get(weight, stages))
            by_copies.setdefault(holders // self._placed.sharding_of(weight).shard_count(weight), []).append(gradient)
        squares = torch.zeros((), device=self._backend.device)
        for copies, gradients in by_copies.items():
            squares += _norm(gradients).float().square() / copies
        return world.all_reduce(squares).sqrt()

    def judge(self, *values: torch.Tensor) -> StepVerdict:
        """Find whether the step is finite. This is its one read of the device; a lazy device is not read at all."""
        together = torch.stack(values)
        host_must_know = self._loss_scale is not None or self._precision.follows_steps
        unread = self._backend.capabilities.lazy and not host_must_know and self._placed.can_mask_a_step
        return StepVerdict(together if unread else together.cpu(), is_read=not unread)

    def apply(self, verdict: StepVerdict, statistics: Sequence[RunningStatistics]) -> None:
        """Update the weights if the step is finite. If it is not, put the running statistics back."""
        if not verdict.is_read:
            finite = verdict.values.isfinite().all()
            for each in statistics:
                each.restore(unless=finite)
            self._placed.step(only_if=finite)
        elif verdict.goes_ahead:
            self._placed.step()
        else:
            for each in statistics:
                each.restore()
        self._placed.masters.exact_gradients = {}
        self._precision.end_step((each.model for each in self._placed.models), was_skipped=not verdict.goes_ahead)


def weighted(loss: torch.Tensor, weight: float, backend: Backend) -> torch.Tensor:
    if backend.capabilities.lazy:  # As data, a new weight does not make a new graph.
        return loss * backend.move(torch.tensor([weight]))[0]
    return loss if weight == 1 else loss * weight


def average_gradients(
    weights: Sequence[torch.Tensor],
    group: Collectives,
    local: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] = lambda _, gradient: gradient,
) -> None:
    """Average gradients over the group. `local` gives this rank's shard of a weight's gradient."""
    if used := _fill_in_gradients([weight for weight in weights if weight.requires_grad], group):
        gradients = [local(weight, torch.as_tensor(weight.grad)) for weight in used]
        with group.one_graph():
            in_buckets(gradients, lambda flat: group.all_reduce(flat, "mean"), group.bucket_bytes)


def _fill_in_gradients(weights: Sequence[torch.Tensor], group: Collectives) -> list[torch.Tensor]:
    """Give a gradient of zeros to each weight that only other ranks used. Returns the weights to average."""
    if group.size == 1 or not weights:
        return []
    users = group.sum_numbers([weight.grad is not None for weight in weights])
    used = [weight for weight, count in zip(weights, users, strict=True) if count]
    for weight in used:
        weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
    if any(0 < count < group.size for count in users):
        group.barrier()  # The ranks have done different work, which a lazy device must run before they communicate.
    return used


def _norm(gradients: list[torch.Tensor]) -> torch.Tensor:
    dense = [each.coalesce().values() if each.is_sparse else each for each in gradients]
    norms: list[torch.Tensor] = []
    # In half precision the norm would be rounded to a few bits, or overflow.
    if half := [each for each in dense if each.dtype in HALF_PRECISION]:
        norms += torch._foreach_norm(half, 2, torch.float32)
    if others := [each for each in dense if each.dtype not in HALF_PRECISION]:
        norms += torch._foreach_norm(others)
    if len({each.device for each in norms}) > 1:  # Only with a device map, and moving each is slow even where it stays.
        norms = [each.to(norms[0].device) for each in norms]
    return torch.as_tensor(torch.linalg.vector_norm(torch.stack(norms))) if norms else torch.tensor(0.0)


def _multiply(gradients: list[torch.Tensor], factor: torch.Tensor | float) -> None:
    # A model with a device map has gradients on several devices.
    by_device: dict[torch.device, list[torch.Tensor]] = {}
    for gradient in gradients:
        by_device.setdefault(gradient.device, []).append(gradient)
    for device, there in by_device.items():
        torch._foreach_mul_(there, factor.to(device) if isinstance(factor, torch.Tensor) else factor)
