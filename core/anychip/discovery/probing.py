"""Probes the backends on offer, and opens the one that was asked for or the best one."""

from __future__ import annotations

import os
import pkgutil
import sys
import textwrap
from contextlib import suppress
from dataclasses import dataclass

from anychip.contracts import (
    API_VERSION,
    Availability,
    Backend,
    BackendContext,
    BackendSpec,
    Processes,
    Request,
)
from anychip.discovery.options import build_options
from anychip.discovery.registry import ALLOW_LIST, PLUGIN_FAULTS, Offered, PluginSource, highest_priority, registry
from anychip.errors import AnychipError, BackendError, describe, suggestion, warn
from anychip.plan import Plan

#: The value in the plan of a backend that has hardware here, and could not be used.
PASSED_OVER = "passed over"
_HOW_TO_CHOOSE = "Choose with --backend, backend= or ANYCHIP_BACKEND"


@dataclass(frozen=True)
class BackendInfo:
    """A discovered backend, or a broken plugin, which has no priority."""

    name: str
    available: bool
    reason: str
    priority: int | None
    distribution: str | None


def backends() -> list[BackendInfo]:
    """List every discovered backend and broken plugin, the usable ones first, by priority. This imports no torch."""
    found = []
    for offered in _specs():
        spec, verdict = offered.offer, _probe(offered.offer)
        found.append(
            BackendInfo(spec.name, verdict.available, verdict.reason, spec.priority, offered.source.distribution)
        )
    broken = {**registry().rejected, **registry().faults}
    found += [
        BackendInfo(source.name, False, f"The plugin {reason}", None, source.distribution)
        for source, reason in broken.items()
    ]
    return sorted(found, key=lambda info: (not info.available, -(info.priority or 0), info.name))


def open_backend(request: Request, asked_by: str | None, processes: Processes, plan: Plan) -> Backend:
    """Create the backend for a request. `asked_by` names the setting that chose one, if any did."""
    candidates = _candidates(request.backend, request.device_type, asked_by)
    while True:
        chosen = _best(candidates)
        spec = chosen.offer
        context = BackendContext(
            spec=spec,
            options=build_options(spec, request.backend_options),
            request=request,
            processes=processes,
            plan=plan,
        )
        reason = f"chosen by {asked_by}" if asked_by else "the available backend of highest priority"
        plan.record("backend", spec.name, f"{reason} ({chosen.source})")
        _set_environment(spec, plan)
        try:
            backend = _create(context)
        except AnychipError:
            raise  # The backend works, and refuses what was asked of it.
        except PLUGIN_FAULTS as error:
            candidates.remove(chosen)
            failure = f"The {spec.name!r} backend failed to start ({describe(error)})."
            if asked_by or not candidates:
                raise BackendError(f"{failure} Repair it, or use another. {_choices()}") from error
            plan.record(f"backend {spec.name}", PASSED_OVER, failure)
            _warn_loudly(f"{failure} The next best is used instead.")
        else:
            if not asked_by:
                _warn_of_idle_hardware(spec, plan)
            return backend


def require_available(name: str, asked_by: str) -> PluginSource:
    """Find the plugin that would serve a backend, without starting it."""
    if name == "auto":
        raise BackendError(f"{asked_by} needs a backend's name. {_choices()}")
    return _best(_candidates(name, None, asked_by)).source


def _warn_of_idle_hardware(chosen: BackendSpec, plan: Plan) -> None:
    for spec in (found.offer for found in _specs() if found.offer.priority > chosen.priority):
        if not (verdict := _probe(spec)).available and verdict.hardware_found:
            plan.record(f"backend {spec.name}", PASSED_OVER, verdict.reason)
            _warn_loudly(
                f"This machine has hardware for the {spec.name!r} backend, but the run goes to {chosen.name!r}. "
                f"{verdict.reason} If that is what you want, set ANYCHIP_BACKEND={chosen.name}."
            )


def _warn_loudly(message: str) -> None:
    """Print a warning too, since scripts often silence them, and a run on the wrong device can cost days."""
    rule = "!" * 100
    print(rule, textwrap.fill(message, 100, break_long_words=False), rule, sep="\n", file=sys.stderr)
    warn(message)


def prepare_environment() -> None:
    """Set the variables of the backend that is likely to be chosen, while torch can still see them."""
    if "torch" not in sys.modules:
        # A Runtime reports a bad choice, and may be given a better one.
        with suppress(BackendError):
            likely = _best(_candidates(os.environ.get("ANYCHIP_BACKEND") or None, None, "ANYCHIP_BACKEND"))
            _set_environment(likely.offer, Plan())


def _specs() -> list[Offered[BackendSpec]]:
    offers = registry().collect("anychip_backends", BackendSpec, {}).offers
    return [found for found in offers if not any(_gives_way(found.offer, other.offer) for other in offers)]


def _gives_way(spec: BackendSpec, other: BackendSpec) -> bool:
    """A last resort leaves a device type to its own plugin, even one that finds the device unusable."""
    return spec.last_resort and not other.last_resort and spec.name in (other.name, other.device_type)


def _probe(spec: BackendSpec) -> Availability:
    try:
        if spec.api_version > API_VERSION:
            reason = f"It needs plugin API {spec.api_version} and this anychip has {API_VERSION}. Upgrade anychip."
            return Availability(False, reason)
        verdict = spec.probe()
        return Availability(bool(verdict.available), str(verdict.reason), bool(verdict.hardware_found))
    except PLUGIN_FAULTS as error:
        return Availability(False, f"Its probe failed ({describe(error)}). Upgrade or remove the plugin.")


def _candidates(name: str | None, device_type: str | None, asked_by: str | None) -> list[Offered[BackendSpec]]:
    specs = _specs()
    if name is not None and name != "auto":
        specs = [found for found in specs if found.offer.name == name]
    elif device_type is not None:
        specs = [found for found in specs if (found.offer.device_type or found.offer.name) == device_type]
    available = [found for found in specs if _probe(found.offer).available]
    if available:
        return available

    wanted = name or device_type
    listed = backends()
    reasons = [info.reason for info in listed if info.name in {wanted, *(found.offer.name for found in specs)}]
    if wanted in (None, "auto") and os.environ.get(ALLOW_LIST):
        problem = f"No backend is available from the plugins that {ALLOW_LIST} allows. Add one, or unset it."
    elif wanted in (None, "auto"):
        problem = "No backend is available. Reinstall anychip to restore the built-in ones."
    elif reasons:
        problem = f"{asked_by} asks for the {wanted!r} backend, which is unavailable. {' '.join(reasons)}"
    else:
        problem = (
            f"{asked_by} asks for the {wanted!r} backend, which is unknown."
            f"{suggestion(str(wanted), (info.name for info in listed))} "
            "Install its plugin, or add it with anychip.register()."
        )
        problem += f" {ALLOW_LIST} is set, and may leave its plugin out." if os.environ.get(ALLOW_LIST) else ""
    raise BackendError(f"{problem}\n{_choices()}")


def _choices() -> str:
    names = ", ".join(info.name for info in backends() if info.available) or "none"
    return f"Available backends: {names}. {_HOW_TO_CHOOSE}; `anychip backends` explains each."


def _best(candidates: list[Offered[BackendSpec]]) -> Offered[BackendSpec]:
    return highest_priority(candidates, "a backend", f"{_HOW_TO_CHOOSE}, or remove one of the plugins.")


def _set_environment(spec: BackendSpec, plan: Plan) -> None:
    for variable, value in spec.environment.items():
        if variable in os.environ:
            reason = "already set"
        elif "torch" in sys.modules:
            reason = "set after torch had loaded, which may be too late; import from anychip first, or export it"
        else:
            reason = f"set for the {spec.name} backend"
        plan.record(variable, os.environ.setdefault(variable, value), reason)


def _create(context: BackendContext) -> Backend:
    create = context.spec.create
    backend = (pkgutil.resolve_name(create) if isinstance(create, str) else create)(context)
    if not isinstance(backend, Backend):
        raise TypeError(f"its factory returned {backend!r}, which is not a Backend")
    return backend
