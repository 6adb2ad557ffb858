"""Records in the plan which speed-ups are used: a topic for each, and the line or two that are printed."""

from collections.abc import Mapping, Sequence

from anychip.checks.speedup_timing import SpeedupTiming
from anychip.contracts import SpeedupOffer
from anychip.plan import Plan


def report_speedups(
    plan: Plan,
    stage: str,
    offers: Sequence[SpeedupOffer],
    refusals: Mapping[str, str | None],
    timing: SpeedupTiming | None,
) -> None:
    """`stage` begins each topic: nothing in training, and "evaluation " otherwise."""
    for offer in offers:
        refusal = refusals[offer.name]
        plan.record(f"{stage}speed-up {offer.name}", "not used" if refusal else "used", refusal or offer.reason)
    used = [offer.name for offer in offers if not refusals[offer.name]]
    summary = ", ".join(used) or str(refusals[offers[0].name])
    plan.record(f"{stage}speedups", f"{len(used)} of {len(offers)}" if used else "none", summary)
    if timing:
        plan.record(f"{stage}speed-ups timed", "kept" if timing.they_win else "dropped", str(timing))
