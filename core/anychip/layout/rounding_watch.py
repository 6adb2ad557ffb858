"""Measures how much of the real updates is lost to weights in half precision."""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch.optim import Optimizer

from anychip.contracts import Backend, Collectives
from anychip.errors import warn
from anychip.layout.master_weights import MasterWeights
from anychip.layout.mixed_precision import HALF_PRECISION
from anychip.layout.optimizer_kinds import optimized_weights
from anychip.plan import Plan

_LARGE_SHARE_OF_A_STEP, _LARGE_SHARE_OF_A_RUN = 0.25, 0.5
_MOST_WEIGHTS, _ELEMENTS_OF_EACH = 64, 4096
#: The settings with which an optimizer carries small updates over by itself.
_COMPENSATES = re.compile("kahan|stochastic_round|master_weight")


#: Estimates how many of a weight's elements that had a gradient have not moved since, and how many had one.
_Counter = Callable[[], torch.Tensor]


@dataclass(eq=False)
class RoundingWatch:
    """All ranks call its methods together, and have the same learning rate."""

    masters: MasterWeights
    backend: Backend
    world: Collectives
    plan: Plan
    is_due: bool
    _last_rate: float | None = None
    #: Of weights that have master weights, from the optimizer's first step.
    _since_the_start: list[_Counter] | None = None

    def around_update(self) -> AbstractContextManager[None]:
        """Measure the first update that is past any warm-up, for the weights that have no master weights."""
        optimizer = self.masters.optimizer
        if self.is_due and self._last_rate is None and not self.world.sum_numbers([len(optimizer.state)])[0]:
            self._since_the_start = self._counters(self.masters.covered())
        return self._measuring(optimizer) if self.is_due and self._rate_has_peaked(optimizer) else nullcontext()

    @contextmanager
    def _measuring(self, optimizer: torch.optim.Optimizer) -> Iterator[None]:
        self.is_due = False
        counters = self._counters([each for each in optimized_weights(optimizer) if self._is_rounded(each)])
        yield
        if (share := self._unmoved_share(counters)) is None:
            return
        finding = f"in one step, {share:.0%} of the half-precision weights that had a gradient did not move"
        self.plan.record("master weights", False, f"measured: {finding}")
        if share > _LARGE_SHARE_OF_A_STEP:
            warn(
                f"Updates round away: {finding}. Set master_weights=True, which has the optimizer update fp32 copies, "
                "or load the model with dtype=torch.float32. master_weights=False accepts the loss silently."
            )

    def finish(self) -> None:
        """Warn if the master weights have moved too little for the model, which is what gets saved, to show it."""
        counters, self._since_the_start = self._since_the_start, None
        if counters is not None and (share := self._unmoved_share(counters) or 0) > _LARGE_SHARE_OF_A_RUN:
            warn(
                f"{share:.0%} of the trained weights end as they began: what their fp32 master weights have learnt "
                "rounds away in the half-precision model. To keep so small a change, load it with dtype=torch.float32."
            )

    def _unmoved_share(self, counters: list[_Counter]) -> float | None:
        counts = sum((count() for count in counters), torch.zeros(2, device=self.backend.device))
        self.backend.end_step()
        unmoved, pushed = self.world.sum_numbers(counts.tolist())
        return unmoved / pushed if pushed else None

    def _rate_has_peaked(self, optimizer: Optimizer) -> bool:
        rate = max(float(group.get("lr") or 0) for group in optimizer.param_groups)
        last_rate, self._last_rate = self._last_rate, rate
        return 0 < rate <= (last_rate or 0)

    def _is_rounded(self, weight: torch.Tensor) -> bool:
        return weight.grad is not None and weight.dtype in HALF_PRECISION and not self.masters.covers(weight)

    def _counters(self, weights: list[torch.Tensor]) -> list[_Counter]:
        dense = [weight for weight in weights if not torch.as_tensor(weight.grad).is_sparse]
        return [self._counter(weight) for weight in dense[:: len(dense) // _MOST_WEIGHTS + 1]]

    @torch.no_grad()
    def _counter(self, weight: torch.Tensor) -> _Counter:
        stride = self.masters.local(weight, weight).numel() // _ELEMENTS_OF_EACH | 1

        def sample(tensor: torch.Tensor) -> torch.Tensor:
            return self.masters.local(weight, tensor).detach().flatten()[::stride]

        before, pushed = sample(weight).clone(), sample(torch.as_tensor(weight.grad)) != 0
        return lambda: (
            stride * torch.stack([pushed & (sample(weight) == before), pushed]).sum(1).to(self.backend.device)
        )


def compensates_for_rounding(optimizer: Optimizer) -> bool:
    settings = [vars(optimizer), *optimizer.param_groups]
    return any(value is True and _COMPENSATES.search(str(name)) for each in settings for name, value in each.items())
