"""From finished backward passes to updated weights: average, unscale, clip, step."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from anychip.contracts import Backend, Collectives
from anychip.layout.mixed_precision import HALF_PRECISION, MixedPrecision
from anychip.layout.placed_optimizer import PlacedOptimizer
from anychip.layout.running_statistics import RunningStatistics
from anychip.portable.buckets import in_buckets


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

    @torch.no_grad()
    def finish_gradients(self, weights: Sequence[torch.Tensor], max_norm: float | None) -> torch.Tensor:
        """Complete and clip the gradients. Returns their norm before clipping, which is the same on every rank."""
        models, sharding_of = self._placed.models, self._placed.sharding_of
        averaged = set().union(*(placed.take_averaged() for placed in models))
        unfinished = [weight for weight in weights if weight not in averaged]
        average_gradients(unfinished, self._mesh.data, lambda weight, gradient: sharding_of(weight).local(gradient))
        for placed in models:
            placed.sharding.finish_gradients(placed.model)
        local = {weight: sharding_of(weight).local(weight.grad) for weight in weights if weight.grad is not None}
        norm, exact = self._global_norm(local), self._exact_gradients()
        gradients = [*local.values(), *exact.values()]
        if self._loss_scale:
            _multiply(gradients, 1 / self._loss_scale.scale)
            norm = norm / self._loss_scale.scale
        if max_norm is not None and max_norm > 0:
            _multiply(gradients, torch.clamp(max_norm / (norm + 1e-6), max=1.0))
        for weight, gradient in exact.items():
            local[weight].copy_(gradient)
        return norm

    def _exact_gradients(self) -> dict[torch.Tensor, torch.Tensor]:
        """Copy to fp32 the scaled gradients of this rank's master weights. Returns this rank's shards of the copies."""
        masters, holder = self._placed.masters, self._placed.zero_1.holder
        scaled = masters.covered() if self._loss_scale else []
        held = [weight for weight in scaled if holder(weight) in (None, self._mesh.data.rank)]
        masters.exact_gradients = {weight: torch.as_tensor(weight.grad).float() for weight in held}
        return {weight: masters.local(weight, gradient) for weight, gradient in masters.exact_gradients.items()}

    def _global_norm(self, local: dict[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        if not self._mesh.shards_models:
            return _norm(list(local.values())).to(self._backend.device, torch.float32)
        world = self._mesh.world
        by_copies: dict[int, list[torch.Tensor]] = {}
        for weight, gradient in local.items():
            by_copies.setdefault(world.size // self._placed.sharding_of(weight).shard_count(weight), []).append(
                gradient
            )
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
    trained = [weight for weight in weights if weight.requires_grad]
    if group.size == 1 or not trained:
        return
    # A weight that only some ranks used needs a gradient on all; one that none used must keep none.
    users = group.sum_numbers([weight.grad is not None for weight in trained])
    gradients = []
    for weight, used in zip(trained, users, strict=True):
        if used:
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            gradients.append(local(weight, weight.grad))
    if any(0 < used < group.size for used in users):
        group.barrier()  # The ranks have done different work, which a lazy device must run before they communicate.
    with group.one_graph():
        in_buckets(gradients, lambda flat: group.all_reduce(flat, "mean"), group.bucket_bytes)


def _norm(gradients: list[torch.Tensor]) -> torch.Tensor:
    dense = [each.coalesce().values() if each.is_sparse else each for each in gradients]
    # In half precision the norm would be rounded to a few bits, or overflow.
    if half := [each for each in dense if each.dtype in HALF_PRECISION]:
        dense = [
            *(each for each in dense if each.dtype not in HALF_PRECISION),
            *torch._foreach_norm(half, 2, torch.float32),
        ]
    return torch.nn.utils.get_total_norm(dense)


def _multiply(gradients: list[torch.Tensor], factor: torch.Tensor | float) -> None:
    # A model with a device map has gradients on several devices.
    for device in {gradient.device for gradient in gradients}:
        there = [gradient for gradient in gradients if gradient.device == device]
        torch._foreach_mul_(there, factor.to(device) if isinstance(factor, torch.Tensor) else factor)
