"""Measures, in one real step, how much of the update is lost to weights in half precision."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch.optim import Optimizer

from anychip.contracts import Backend, Collectives
from anychip.errors import warn
from anychip.layout.master_weights import MasterWeights
from anychip.layout.mixed_precision import HALF_PRECISION
from anychip.layout.optimizer_kinds import optimized_weights
from anychip.plan import Plan

_LARGE_SHARE = 0.25
_MOST_WEIGHTS, _ELEMENTS_OF_EACH = 64, 4096
#: The settings with which an optimizer carries small updates over by itself.
_COMPENSATES = re.compile("kahan|stochastic_round|master_weight")


@dataclass(eq=False)
class RoundingWatch:
    masters: MasterWeights
    backend: Backend
    world: Collectives
    plan: Plan
    is_due: bool
    _last_rate: float = 0.0

    @contextmanager
    def around_update(self) -> Iterator[None]:
        """Measure the first update that is past any warm-up. All ranks call this, with the same learning rate."""
        optimizer = self.masters.optimizer
        if not (self.is_due and self._rate_has_peaked(optimizer)):
            yield
            return
        self.is_due = False
        rounded = [each for each in optimized_weights(optimizer) if self._is_rounded(each)]
        counters = [self._counter(weight) for weight in rounded[:: len(rounded) // _MOST_WEIGHTS + 1]]
        yield
        counts = sum((count() for count in counters), torch.zeros(2, device=self.backend.device))
        self.backend.end_step()
        unmoved, pushed = self.world.sum_numbers(counts.tolist())
        if pushed:
            self._report(unmoved / pushed)

    def _rate_has_peaked(self, optimizer: Optimizer) -> bool:
        rate = max(float(group.get("lr") or 0) for group in optimizer.param_groups)
        last_rate, self._last_rate = self._last_rate, rate
        return 0 < rate <= last_rate

    def _is_rounded(self, weight: torch.Tensor) -> bool:
        has_gradient = weight.grad is not None and not weight.grad.is_sparse
        return has_gradient and weight.dtype in HALF_PRECISION and not self.masters.covers(weight)

    @torch.no_grad()
    def _counter(self, weight: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Return a function that estimates how many elements with a gradient have not moved, and how many have one."""
        stride = self.masters.local(weight, weight).numel() // _ELEMENTS_OF_EACH | 1

        def sample(tensor: torch.Tensor) -> torch.Tensor:
            return self.masters.local(weight, tensor).detach().flatten()[::stride]

        before, pushed = sample(weight).clone(), sample(torch.as_tensor(weight.grad)) != 0
        return lambda: (
            stride * torch.stack([pushed & (sample(weight) == before), pushed]).sum(1).to(self.backend.device)
        )

    def _report(self, share: float) -> None:
        finding = f"in one step, {share:.0%} of the half-precision weights that had a gradient did not move"
        self.plan.record("master weights", False, f"measured: {finding}")
        if share > _LARGE_SHARE:
            warn(
                f"Updates round away: {finding}. Set master_weights=True, which has the optimizer update fp32 copies, "
                "or load the model with dtype=torch.float32. master_weights=False accepts the loss silently."
            )


def compensates_for_rounding(optimizer: Optimizer) -> bool:
    settings = [vars(optimizer), *optimizer.param_groups]
    return any(value is True and _COMPENSATES.search(str(name)) for each in settings for name, value in each.items())
