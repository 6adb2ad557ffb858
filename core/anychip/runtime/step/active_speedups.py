"""Creates the speed-ups for one model and loss, keeps those that are exact, and puts them around each pass."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from weakref import WeakKeyDictionary

from torch import nn

from anychip.batching.tensors import Batch
from anychip.checks.batch_kind import BatchKind
from anychip.checks.objective import Objective
from anychip.checks.speedup_check import SpeedupVerdicts, applying, check_speedups, conditions_of
from anychip.checks.speedup_timing import SpeedupTiming, time_speedups
from anychip.contracts import Context, Pass, Speedup, SpeedupContext, SpeedupOffer
from anychip.errors import describe, warn
from anychip.plan import Plan
from anychip.runtime.step.speedup_obstacles import obstacle_to_all, obstacle_to_offer, obstacle_to_timing
from anychip.runtime.step.speedup_report import report_speedups

_NO_GAIN = "no clear gain on this device; speedups=True uses them anyway"


@dataclass(frozen=True)
class SpeedupOffers:
    offers: Sequence[SpeedupOffer]
    context: Context
    #: By model, so that only its first evaluation is timed.
    evaluation_timings: WeakKeyDictionary[nn.Module, SpeedupTiming] = field(default_factory=WeakKeyDictionary)


class ActiveSpeedups:
    def __init__(self, offered: SpeedupOffers, objective: Objective, plan: Plan) -> None:
        self._offers, self._context = offered.offers, offered.context
        self._evaluation_timings = offered.evaluation_timings
        self._asked = offered.context.request.speedups
        #: The names of those that must win a timing.
        self._unmeasured = set() if self._asked else {offer.name for offer in self._offers if not offer.default}
        self._objective, self._placed, self._plan = objective, objective.placed, plan
        self._stage = "" if objective.training else "evaluation "
        self._active: list[Speedup] = []
        self._kind: BatchKind | None = None
        self._held_back = 0

    @property
    def change_passes(self) -> bool:
        """Whether any acts on the passes, and not only on the process."""
        return any(type(speedup).for_pass is not Speedup.for_pass for speedup in self._active)

    def choose(
        self, batch: Batch, batches: float, known: SpeedupVerdicts | None, until: ExitStack
    ) -> SpeedupVerdicts | None:
        """Probe the speed-ups on one of about `batches`, unless a checkpoint's verdicts hold. All ranks call this."""
        if not self._offers:
            return None
        objective, model = self._objective, self._placed.model
        known = known if known and known.backend == self._placed.backend.name else None
        earlier = (known and known.timing) if objective.training else self._evaluation_timings.get(model)
        untimed = obstacle_to_timing(self._placed.backend, batches)
        create = partial(self._create, self._obstacles(None if earlier else untimed))
        made = create(model)
        usable = {name: each for name, each in made.items() if isinstance(each, Speedup)}
        refusals: dict[str, str | None] = {name: each for name, each in made.items() if isinstance(each, str)}
        if not usable:
            self._adopt(usable, refusals, None, until)
            return None
        if known is None or not self._still_holds(known, usable):
            known = check_speedups(objective, usable, create, batch, math.inf if self._asked else batches)
        self._kind, refusals = known.kind, {**refusals, **known.refusals}
        exact = {name: each for name, each in usable.items() if refusals[name] is None}
        unmeasured = sorted(self._unmeasured & exact.keys())
        timing = earlier if earlier and earlier.names == unmeasured else None
        if unmeasured and not timing and not untimed:
            timing = self._time(exact, batch)
        if not (timing and timing.they_win):
            refusals.update(dict.fromkeys(unmeasured, _NO_GAIN if timing else untimed))
        if timing and not objective.training:
            self._evaluation_timings[model] = timing
        self._adopt(usable, refusals, timing, until)
        return replace(known, timing=timing)

    def applied(self, batch: Batch) -> AbstractContextManager[None]:
        """The context of one pass over a batch on the host. Each rank decides alone, by its own batch."""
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
            self._plan.record(f"{self._stage}speed-ups held back", f"{self._held_back} batches", reason)
        return applying(self._active if known else [], Pass(may_skip_padding=alike))

    def _adopt(
        self,
        usable: Mapping[str, Speedup],
        refusals: Mapping[str, str | None],
        timing: SpeedupTiming | None,
        until: ExitStack,
    ) -> None:
        report_speedups(self._plan, self._stage, self._offers, refusals, timing)
        for offer in self._offers:
            if (refusal := refusals[offer.name]) is None:
                until.enter_context(usable[offer.name].for_run())
                self._active.append(usable[offer.name])
            elif self._objective.training and isinstance(self._asked, tuple):
                warn(f"The speed-up {offer.name!r} is not used: {refusal}.")

    def _time(self, exact: Mapping[str, Speedup], batch: Batch) -> SpeedupTiming:
        """Time the unmeasured speed-ups together, on top of the others."""
        unmeasured = {name: each for name, each in exact.items() if name in self._unmeasured}
        kind = self._kind
        how = Pass(may_skip_padding=kind is not None and kind.has_columns_of(batch) and kind.is_padded_alike(batch))
        others = [each for name, each in exact.items() if name not in unmeasured]
        ways = [partial(applying, speedups, how) for speedups in (list(exact.values()), others)]
        return time_speedups(self._objective, unmeasured, batch, ways)

    def _still_holds(self, known: SpeedupVerdicts, usable: Mapping[str, Speedup]) -> bool:
        newly_asked_for = known.kind is None and self._asked
        return (
            not newly_asked_for
            and known.conditions == conditions_of(self._placed)
            and known.refusals.keys() == usable.keys()
        )

    def _obstacles(self, untimed: str | None) -> dict[str, str | None]:
        """For each offer, what rules it out before it is created. `untimed` says why no timing can be made."""
        to_all = obstacle_to_all(self._objective, asked=bool(self._asked))
        return {
            offer.name: to_all
            or obstacle_to_offer(self._objective, offer)
            or (untimed if offer.name in self._unmeasured else None)
            for offer in self._offers
        }

    def _create(self, obstacles: Mapping[str, str | None], model: nn.Module) -> dict[str, Speedup | str]:
        """Each speed-up for this model, or why it cannot be used."""
        context = SpeedupContext(
            **{**vars(self._context), "plan": self._plan},
            model=model,
            training=self._objective.training,
            loss_only=self._objective.loss_only,
        )
        made: dict[str, Speedup | str] = {}
        for offer in self._offers:
            try:
                made[offer.name] = obstacles[offer.name] or offer.create(context)
            except Exception as error:
                made[offer.name] = f"it failed to start ({describe(error)})"
        # Ranks may differ, as when a tracker hooks the model on rank 0 alone, but they probe together.
        refusals = {name: each for name, each in made.items() if isinstance(each, str)}
        for theirs in reversed(self._placed.mesh.world.all_gather_object(refusals)):
            made.update(theirs)
        return made
