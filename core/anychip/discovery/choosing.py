"""Chooses each part of a runtime from the offers that plugins make for its backend."""

from collections.abc import Callable
from typing import TypeVar

from anychip.contracts import (
    AttentionOffer,
    CollectivesOffer,
    Context,
    ModelParallelOffer,
    OptimizerOffer,
    Precision,
    PrecisionOffer,
    Request,
    SpeedupOffer,
    Zero1Offer,
)
from anychip.contracts.offers import Offer
from anychip.discovery.registry import Collected, Offered, PluginSource, collect, highest_priority
from anychip.errors import BackendError, SettingError, suggestion

T = TypeVar("T", bound=Offer)

_MODEL_AXES = ("pipeline_parallel", "context_parallel", "tensor_parallel")
_TIE_REMEDY = "Remove one of the plugins, or give its offer another priority."
_FP32 = Offered(
    PrecisionOffer(name="fp32", support="native", reason="every backend has it", create=lambda _: Precision()),
    PluginSource("anychip"),
)


def choose_precision(context: Context, asked_by: str | None) -> PrecisionOffer:
    collected = _collect("anychip_precisions", PrecisionOffer, context)
    by_name = {"fp32": [_FP32], **_by_name(collected)}

    name = context.request.precision
    reason = f"chosen by {asked_by}" if asked_by else "the default"
    if name == "auto":
        name, reason = _automatic_precision(by_name), f"the fastest native one, as {asked_by} asks"
    offer = _best_precision(by_name[name]) if name in by_name else None
    if offer is None or offer.support == "unsupported":
        usable = [key for key, found in by_name.items() if any(f.offer.support != "unsupported" for f in found)]
        why = f": {offer.reason}." if offer else f".{suggestion(name, usable)}"
        raise SettingError(
            f"{asked_by} asks for {name!r}, which the {context.backend.name!r} backend does not support{why} "
            f"Use one of: {', '.join(sorted(usable))}, auto.{collected.explain_failures()}"
        )
    context.plan.record("precision", name, f"{reason}; {offer.support}: {offer.reason}")
    return offer


def _best_precision(rivals: list[Offered[PrecisionOffer]]) -> PrecisionOffer:
    # A plugin that adds a precision must not tie with the backend's own word that it lacks it.
    usable = [found for found in rivals if found.offer.support != "unsupported"] or rivals[:1]
    return highest_priority(usable, "a precision", _TIE_REMEDY).offer


def _automatic_precision(by_name: dict[str, list[Offered[PrecisionOffer]]]) -> str:
    with_native = [rivals for rivals in by_name.values() if any(found.offer.support == "native" for found in rivals)]
    offers = [_best_precision(rivals) for rivals in with_native]
    scores = {offer.name: offer.auto_rank for offer in offers if offer.support == "native" and offer.auto_rank > 0}
    winners = [name for name, score in scores.items() if score == max(scores.values())]
    if len(winners) > 1:
        raise BackendError(f"precision='auto' finds {' and '.join(winners)} equally good. Name one of them.")
    return winners[0] if winners else "fp32"


def choose_collectives(context: Context) -> CollectivesOffer:
    transport = context.request.transport
    return _choose(
        _collect("anychip_collectives", CollectivesOffer, context),
        lambda offer: transport in (None, offer.name),
        f"{context.processes.size} processes" + (f" over ddp_backend={transport!r}" if transport else ""),
        "Leave ddp_backend unset" if transport else "Run one process",
        context,
    )


def choose_model_parallel(context: Context) -> ModelParallelOffer:
    wanted = wanted_features(context.request)
    collected = _collect("anychip_model_parallel", ModelParallelOffer, context)
    on_offer = {feature for found in collected.offers for feature in wanted if getattr(found.offer, feature)}
    lacking = [setting for feature, setting in wanted.items() if feature not in on_offer]
    return _choose(
        collected,
        lambda offer: all(getattr(offer, feature) for feature in wanted),
        " with ".join(lacking or wanted.values()),
        "Set offload='optimizer'" if "offloads_parameters" in wanted else "Drop the setting",
        context,
    )


def wanted_features(request: Request) -> dict[str, str]:
    """The fields that a `ModelParallelOffer` must have set, each with the setting that asks for it."""
    sizes = {axis: getattr(request, f"{axis}_size") for axis in _MODEL_AXES}
    wanted = {axis: f"{axis}_size={size}" for axis, size in sizes.items() if size > 1}
    if request.sequence_parallel is True and "tensor_parallel" in wanted:
        wanted["sequence_parallel"] = "sequence_parallel=True"
    if request.fully_shard:
        wanted["fully_shard"] = "fully_shard=True"
    if request.shard_group_size is not None:
        wanted["shard_groups"] = f"shard_group_size={request.shard_group_size}"
    if request.offload == "parameters":
        wanted["offloads_parameters"] = "offload='parameters'"
    return wanted


def choose_zero_1(context: Context) -> Zero1Offer:
    collected = _collect("anychip_zero_1", Zero1Offer, context)
    return _choose(collected, lambda offer: True, "zero_1=True", "Drop the setting", context)


def choose_speedups(context: Context, asked_by: str | None) -> list[SpeedupOffer]:
    """Choose the speed-ups that the request allows, the highest priority first."""
    wanted, backend = context.request.speedups, context.backend.name
    if wanted is False:
        context.plan.record("speedups", "none", f"chosen by {asked_by}")
        return []
    collected = _collect("anychip_speedups", SpeedupOffer, context)
    rivals = _by_name(collected)
    named = wanted if isinstance(wanted, tuple) else ()
    for name in named:
        if name not in rivals:
            raise SettingError(
                f"{asked_by} asks for the speed-up {name!r}, which the {backend!r} backend lacks."
                f"{suggestion(name, rivals)} It has: {', '.join(rivals) or 'none'}.{collected.explain_failures()}"
            )
    chosen = []
    for name, found in rivals.items():
        offer = highest_priority(found, "a speed-up", _TIE_REMEDY).offer
        if name in named or not isinstance(wanted, tuple):
            chosen.append(offer)
        else:
            context.plan.record(f"speed-up {name}", "not used", f"{asked_by} leaves it out")
    timed = ", and faster on this device" if wanted is None and not all(offer.default for offer in chosen) else ""
    reason = f"a Trainer uses those that it finds exact{timed}" if rivals else f"no plugin offers any for {backend}"
    context.plan.record("speedups", f"{len(chosen)} to try" if chosen else "none", reason)
    return sorted(chosen, key=lambda offer: -offer.priority)


def rank_attention_kernels(context: Context) -> list[AttentionOffer]:
    return _ranked(_collect("anychip_attention_kernels", AttentionOffer, context), "an attention kernel")


def rank_optimizer_kernels(context: Context) -> list[OptimizerOffer]:
    return _ranked(_collect("anychip_optimizer_kernels", OptimizerOffer, context), "an optimizer kernel")


def _ranked(collected: Collected[T], what: str) -> list[T]:
    """Order the offers by priority, the highest first."""
    priorities = sorted({found.offer.priority for found in collected.offers}, reverse=True)
    levels = ([found for found in collected.offers if found.offer.priority == each] for each in priorities)
    return [highest_priority(level, what, _TIE_REMEDY).offer for level in levels]


def _collect(hook: str, kind: type[T], context: Context) -> Collected[T]:
    collected = collect(hook, kind, backend=context.backend)
    for source, reason in collected.failures.items():
        context.plan.record(f"plugin {source.name}", "ignored", reason)
    return collected


def _by_name(collected: Collected[T]) -> dict[str, list[Offered[T]]]:
    rivals: dict[str, list[Offered[T]]] = {}
    for found in collected.offers:
        rivals.setdefault(found.offer.name, []).append(found)
    return rivals


def _choose(collected: Collected[T], fits: Callable[[T], bool], wanted: str, remedy: str, context: Context) -> T:
    fitting = [found for found in collected.offers if fits(found.offer)]
    if not fitting:
        raise BackendError(
            f"The {context.backend.name!r} backend cannot serve {wanted}: no plugin offers that for it. "
            f"{remedy}, or use another backend.{collected.explain_failures()}"
        )
    return highest_priority(fitting, f"how to serve {wanted}", _TIE_REMEDY).offer
