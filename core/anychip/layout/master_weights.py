"""fp32 copies of half-precision weights, which the optimizer updates in their place."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer

from anychip.arguments.choices import Choice, Choices
from anychip.errors import SettingError, warn
from anychip.layout.kernel_step import LocalShard
from anychip.layout.mixed_precision import HALF_PRECISION, widened
from anychip.layout.optimizer_kinds import optimized_weights, why_no_master_weights
from anychip.plan import Plan
from anychip.portable.stand_ins import updating_instead

#: The key of the copy in a weight's optimizer state, so that it is sharded, saved and resumed with that.
MASTER = "master_weight"


@dataclass(eq=False)
class MasterWeights:
    optimizer: Optimizer
    local: LocalShard
    #: The types of the weights that get a copy.
    dtypes: tuple[torch.dtype, ...]
    #: Whether other weights keep a copy that came with a checkpoint.
    keeps_loaded: bool
    plan: Plan
    #: This step's unscaled gradients of fp16 weights, or this rank's slices of them, which would underflow in fp16.
    exact_gradients: dict[torch.Tensor, torch.Tensor] = field(default_factory=dict)

    def covers(self, weight: torch.Tensor) -> bool:
        return weight.dtype in self.dtypes

    def covered(self) -> list[torch.Tensor]:
        """The weights that this step updates through their copies."""
        weights = optimized_weights(self.optimizer) if self.dtypes else ()
        return [each for each in weights if self.covers(each) and each.grad is not None]

    def continue_from(self, saved_states: Mapping[Any, object]) -> None:
        """Go on keeping copies if the saved run did, whichever rank held them."""
        if self.keeps_loaded and any(isinstance(each, Mapping) and MASTER in each for each in saved_states.values()):
            if self.dtypes != HALF_PRECISION:
                self.plan.record("master weights", True, "the resumed run had them")
            self.dtypes = HALF_PRECISION

    @contextmanager
    def standing_in(
        self, sliced_from: Mapping[torch.Tensor, torch.Tensor]
    ) -> Iterator[dict[torch.Tensor, torch.Tensor]]:
        """Give the optimizer the copies, and afterwards round them into the weights. Yields each copy's weight.

        `sliced_from` gives the weight of each slice that the optimizer holds just now.
        """
        optimizer, exact = self.optimizer, self.exact_gradients
        with torch.no_grad():
            masters = {each: self._take_master(each, exact.get(sliced_from.get(each, each))) for each in self.covered()}
        try:
            with updating_instead(optimizer, masters):
                yield {master: weight for weight, master in masters.items()}
        finally:
            with torch.no_grad():
                for weight, master in masters.items():
                    optimizer.state[weight][MASTER], master.grad = master, None
                    self.local(weight, weight).copy_(self.local(weight, master))

    def _take_master(self, weight: torch.Tensor, exact: torch.Tensor | None) -> torch.Tensor:
        """Take the copy out of the state, which an optimizer fills in only while it is empty."""
        state, gradient = self.optimizer.state[weight], torch.as_tensor(weight.grad)
        master: torch.Tensor | None = state.pop(MASTER, None)
        if master is None or master.dtype is not torch.float32:  # torch's load_state_dict rounds it.
            master = weight.detach().float()
            state.update({key: widened(each) for key, each in state.items() if isinstance(each, torch.Tensor)})
        else:
            _follow(self.local(weight, master), self.local(weight, weight))
        if exact is not None:
            _follow(self.local(weight, exact), self.local(weight, gradient))
        master.grad = gradient.float() if exact is None else exact
        return master


def _follow(exact: torch.Tensor, rounded: torch.Tensor) -> None:
    """Take over the elements that were changed since they were rounded, as by a callback or by loading weights."""
    exact.copy_(torch.where(exact.to(rounded.dtype) == rounded, exact, rounded.float()))


def choose_master_dtypes(optimizer: Optimizer, choices: Choices, plan: Plan) -> tuple[torch.dtype, ...]:
    """Choose the types of the weights that get a copy, and say in the plan what becomes of half-precision ones."""
    setting = choices.get("master_weights", Choice("auto", "the default"))
    implied = choices.get("implies_master_weights") if setting.value == "auto" else None
    dtypes: tuple[torch.dtype, ...]
    # FSDP and DeepSpeed keep copies only under mixed precision.
    if implied and "precision" in choices and choices["precision"].value != "fp32":
        dtypes, reason = HALF_PRECISION, f"as {implied.source} would have kept them"
    elif setting.value == "auto":
        dtypes, reason = (torch.float16,), "an update in fp16 would ruin the weights"
    else:
        dtypes, reason = HALF_PRECISION if setting.value else (), f"chosen by {setting.source}"
    trained = {weight.dtype for weight in optimized_weights(optimizer) if weight.requires_grad}
    if trained.isdisjoint(dtypes):
        if not trained.isdisjoint(HALF_PRECISION):
            automatic = "none unless a resumed run had them; an early step measures what rounds away"
            plan.record("master weights", False, automatic if setting.value == "auto" else reason)
        return dtypes
    if (obstacle := why_no_master_weights(optimizer)) is None:
        plan.record("master weights", True, f"{reason}; the optimizer updates fp32 copies of half-precision weights")
        return dtypes
    problem = f"{type(optimizer).__name__} cannot update fp32 master weights, since {obstacle}."
    if setting.value is True:
        raise SettingError(f"{problem} Load the model with dtype=torch.float32, or drop master_weights=True.")
    warn(f"{problem} So updates are rounded to half precision. Loading the model with dtype=torch.float32 avoids that.")
    plan.record("master weights", False, obstacle)
    return ()
