"""Creates the speed-ups for one model and loss, keeps those that are exact, and puts them around each pass."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass

from anychip.batching.tensors import Batch
from anychip.checks.batch_kind import BatchKind
from anychip.checks.objective import Objective
from anychip.checks.speedup_check import SpeedupVerdicts, applying, check_speedups
from anychip.contracts import Context, Pass, Speedup, SpeedupContext, SpeedupOffer
from anychip.errors import describe, warn
from anychip.plan import Plan

#: With fewer weights than this a step is all overhead, so speed-ups are used only if they are asked for.
_FEWEST_WEIGHTS = 1_000_000


@dataclass(frozen=True)
class SpeedupOffers:
    offers: Sequence[SpeedupOffer]
    context: Context


class ActiveSpeedups:
    def __init__(self, offered: SpeedupOffers, objective: Objective, plan: Plan) -> None:
        self._offers, self._context = offered.offers, offered.context
        self._asked = offered.context.request.speedups
        self._objective, self._placed, self._plan = objective, objective.placed, plan
        self._topic = "speed-up" if objective.training else "evaluation speed-up"
        self._active: list[Speedup] = []
        self._kind: BatchKind | None = None
        self._held_back = 0

    def choose(
        self, batch: Batch, batches: float, known: SpeedupVerdicts | None, until: ExitStack
    ) -> SpeedupVerdicts | None:
        """Probe the speed-ups on one of about `batches`, unless a checkpoint's verdicts hold. All ranks call this."""
        if not self._offers:
            return None
        made = self._create()
        usable = {name: each for name, each in made.items() if isinstance(each, Speedup)}
        if known is None or not self._still_holds(known, usable):
            known = (
                check_speedups(self._objective, usable, batch, math.inf if self._asked else batches) if usable else None
            )
        refusals = {**made, **(known.refusals if known else {})}
        for offer in self._offers:
            refusal = refusals[offer.name]
            self._plan.record(
                f"{self._topic} {offer.name}", "not used" if refusal else "used", str(refusal or offer.reason)
            )
            if refusal is None:
                until.enter_context(usable[offer.name].for_run())
                self._active.append(usable[offer.name])
            elif self._objective.training and isinstance(self._asked, tuple):
                warn(f"The speed-up {offer.name!r} is not used: {refusal}.")
        self._kind = known.kind if known else None
        return known

    def applied(self, batch: Batch) -> AbstractContextManager[None]:
        """The context of one pass over a batch on the host."""
        if not self._active or self._kind is None:
            return nullcontext()
        # On a change of mode transformers resets forward methods, so that must not happen inside the pass.
        if self._objective.training:
            self._objective.set_mode(self._placed.model)
        known = self._kind.has_columns_of(batch)
        alike = known and self._kind.is_padded_alike(batch)
        if not known or (self._kind.fillers and not alike):
            self._held_back += 1
            reason = "their columns or padding were not those of the probe, so they were computed in full"
            self._plan.record(f"{self._topic}s held back", f"{self._held_back} batches", reason)
        return applying(self._active if known else [], Pass(may_skip_padding=alike))

    def _still_holds(self, known: SpeedupVerdicts, usable: dict[str, Speedup]) -> bool:
        newly_asked_for = known.kind is None and self._asked
        return (
            not newly_asked_for
            and known.backend == self._placed.backend.name
            and known.refusals.keys() == usable.keys()
        )

    def _create(self) -> dict[str, Speedup | str]:
        """Each speed-up, or why it cannot be used."""
        objective, world = self._objective, self._placed.mesh.world
        if (obstacle := self._obstacle()) is not None:
            return {offer.name: obstacle for offer in self._offers}
        context = SpeedupContext(
            **{**vars(self._context), "plan": self._plan},
            model=self._placed.model,
            training=objective.training,
            loss_only=objective.loss_only,
        )
        made: dict[str, Speedup | str] = {}
        for offer in self._offers:
            try:
                made[offer.name] = offer.create(context)
            except Exception as error:
                made[offer.name] = f"it failed to start ({describe(error)})"
        # Ranks may differ, as when a tracker hooks the model on rank 0 alone, but they probe together.
        refusals = {name: each for name, each in made.items() if isinstance(each, str)}
        for theirs in reversed(world.all_gather_object(refusals)):
            made.update(theirs)
        return made

    def _obstacle(self) -> str | None:
        placed = self._placed
        small = sum(weight.numel() for weight in placed.model.parameters()) < _FEWEST_WEIGHTS
        compiled = any(
            vars(each).get("_compiled_call_impl") or "_orig_mod" in each._modules for each in placed.model.modules()
        )
        obstacles = {
            "the model is too small to gain; speedups=True uses them anyway": small and not self._asked,
            "the model is sharded": placed.mesh.shards_models,
            "the model is compiled": compiled,
            "half-precision or quantised weights would hide a wrong gradient": placed.has_coarse_weights,
            "this run only compiles": not placed.backend.capabilities.real_results,
        }
        return next((reason for reason, holds in obstacles.items() if holds), self._objective.speedup_obstacle)
