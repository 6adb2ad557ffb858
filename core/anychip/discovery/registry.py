"""Loads plugins and calls their hooks one by one, so that a broken plugin harms no other."""

from __future__ import annotations

import inspect
import keyword
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, is_dataclass
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any, Generic, TypeVar

import pluggy

from anychip import hookspecs
from anychip.contracts import ArgumentSpec, BackendSpec, OptionsSpec, Processes
from anychip.contracts.offers import Offer
from anychip.errors import BackendError, describe, suggestion, warn

T = TypeVar("T")
Ranked = TypeVar("Ranked", bound=Offer | BackendSpec)

# A vendor's library may call sys.exit when it finds no driver.
PLUGIN_FAULTS = (Exception, SystemExit)
#: Names the installed plugins that load, or with a leading "-" those that do not.
ALLOW_LIST = "ANYCHIP_PLUGINS"


@dataclass(frozen=True)
class PluginSource:
    """Where a plugin came from. One registered in code has no distribution."""

    name: str
    distribution: str | None = None

    def __str__(self) -> str:
        return f"plugin {self.name!r}" + (f" of {self.distribution}" if self.distribution else "")


@dataclass(frozen=True)
class Offered(Generic[T]):
    """An offer, and the plugin that made it."""

    offer: T
    source: PluginSource


@dataclass
class Collected(Generic[T]):
    """All answers to one hook."""

    offers: list[Offered[T]] = field(default_factory=list)
    failures: dict[PluginSource, str] = field(default_factory=dict)

    def explain_failures(self) -> str:
        return "".join(f"\nThe {source} {reason}" for source, reason in self.failures.items())


class _Manager(pluggy.PluginManager):
    """Passes over the hooks that this release cannot call, which a plugin may have for a later one."""

    def __init__(self) -> None:
        super().__init__("anychip")
        self.add_hookspecs(hookspecs)
        #: Those of the plugin that is being registered.
        self.passed_over: list[str] = []

    def parse_hookimpl_opts(self, plugin: object, name: str) -> pluggy.HookimplOpts | None:
        if (options := super().parse_hookimpl_opts(plugin, name)) is None:
            return None
        known = {hook: spec for hook, spec in vars(hookspecs).items() if hook.startswith("anychip_")}
        if (hook := options.get("specname") or name) not in known:
            self.passed_over += [f"unknown hook {hook!r}.{suggestion(hook, known)}"] * (not options.get("optionalhook"))
            return None
        parameters = inspect.signature(getattr(plugin, name)).parameters.values()
        named = (each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
        required = {each.name for each in named if each.default is each.empty}
        if unknown := sorted(required - {"self", *inspect.signature(known[hook]).parameters}):
            self.passed_over.append(f"unknown argument {unknown[0]!r} of the hook {hook!r}.")
            return None
        return options


class Registry:
    """The plugins of this process, and what went wrong with those that are broken."""

    def __init__(self) -> None:
        self._manager = _Manager()
        self._plugins: dict[PluginSource, object] = {}
        #: For each plugin that was turned away, the reason.
        self.rejected: dict[PluginSource, str] = {}
        #: The latest fault in a hook of each plugin that was accepted.
        self.faults: dict[PluginSource, str] = {}
        self._waiting = self._allowed(list(entry_points(group="anychip")))

    def _allowed(self, entries: list[EntryPoint]) -> list[EntryPoint]:
        """Keep the entries that the allow list admits. The others are never imported, and are listed as left out."""
        words = os.environ.get(ALLOW_LIST, "").replace(",", " ").split()
        wanted, installed = {word for word in words if not word.startswith("-")}, {entry.name for entry in entries}
        for name in sorted({word.removeprefix("-") for word in words} - installed):
            known = f"{suggestion(name, installed)} The plugins are: {', '.join(sorted(installed))}."
            warn(f"{ALLOW_LIST} names {name!r}, which is not installed.{known}")
        left_out = [entry for entry in entries if f"-{entry.name}" in words or (wanted and entry.name not in wanted)]
        self.rejected.update({_source(entry): f"is left out by {ALLOW_LIST}." for entry in left_out})
        return [entry for entry in entries if _source(entry) not in self.rejected]

    def load_installed(self) -> None:
        # Popping first lets a plugin's module use anychip while it is being imported.
        while self._waiting:
            self._load(self._waiting.pop(0))

    def _load(self, entry: EntryPoint) -> None:
        source = _source(entry)
        try:
            plugin = entry.load()
        except PLUGIN_FAULTS as error:
            self.rejected[source] = f"failed to import ({describe(error)}). Reinstall or remove it."
        else:
            self.add(plugin, source)

    def add(self, plugin: object, source: PluginSource) -> None:
        if self._manager.is_registered(plugin):
            return
        self._remove(source)
        self._manager.passed_over = passed_over = list[str]()
        try:
            self._plugins[source] = plugin = plugin() if isinstance(plugin, type) else plugin
            self._manager.register(plugin, name=str(source))
            if not self._manager.get_hookcallers(plugin):
                raise ValueError(" ".join(passed_over) or "it implements no hook; mark each with @anychip.hookimpl")
        except PLUGIN_FAULTS as error:
            self._remove(source)
            self.rejected[source] = (
                f"failed validation ({describe(error)}). Fix it, or upgrade anychip if it needs a newer one."
            )
        else:
            for problem in passed_over:
                warn(f"The {source} has an {problem} Its other hooks are used. To use this one, upgrade anychip.")

    def _remove(self, source: PluginSource) -> None:
        for table in (self._plugins, self.rejected, self.faults):
            table.pop(source, None)
        if self._manager.has_plugin(str(source)):
            self._manager.unregister(name=str(source))

    def unused_name(self, plugin: object) -> str:
        name = base = getattr(plugin, "__name__", type(plugin).__name__)
        taken = {source.name for source in (*self._plugins, *self.rejected)}
        number = 1
        while name in taken:
            number += 1
            name = f"{base}-{number}"
        return name

    def collect(self, hook: str, kind: type[T], arguments: dict[str, object]) -> Collected[T]:
        collected: Collected[T] = Collected()
        for source, plugin in sorted(self._plugins.items(), key=lambda item: str(item[0])):
            others = [other for other in self._plugins.values() if other is not plugin]
            try:
                answers = self._manager.subset_hook_caller(hook, others)(**arguments)
                offers = [Offered(offer, source) for answer in answers for offer in _offers_in(answer, kind)]
            except PLUGIN_FAULTS as error:
                self.faults[source] = collected.failures[source] = f"failed in {hook} ({describe(error)})."
            else:
                collected.offers += offers
        return collected


def _source(entry: EntryPoint) -> PluginSource:
    return PluginSource(entry.name, entry.dist.name if entry.dist else None)


def _validate(offer: Any) -> None:
    if not isinstance(offer.name, str) or not isinstance(getattr(offer, "priority", 0), int):
        raise TypeError("an offer's name must be a string, and its priority an integer")
    if isinstance(offer, ArgumentSpec) and (not offer.name.isidentifier() or keyword.iskeyword(offer.name)):
        raise TypeError(f"the argument's name {offer.name!r} is not an identifier")
    environment = offer.environment if isinstance(offer, BackendSpec) else {}
    if not all(isinstance(text, str) for item in environment.items() for text in item):
        raise TypeError("a backend's environment must map strings to strings")
    if isinstance(offer, BackendSpec | OptionsSpec) and offer.options is not None and not is_dataclass(offer.options):
        raise TypeError("options must be a data class")


def _offers_in(answer: Any, kind: type[T]) -> list[T]:
    offers = [answer] if isinstance(answer, kind) else list(answer)
    for offer in offers:
        if not isinstance(offer, kind):
            raise TypeError(f"it returned {offer!r}, which is not a {kind.__name__}")
        if kind is not Processes:  # The one answer that has no name.
            _validate(offer)
    return offers


@cache
def _registry() -> Registry:
    return Registry()


def registry() -> Registry:
    found = _registry()
    found.load_installed()
    return found


def register(plugin: object, name: str | None = None) -> None:
    """Add a plugin that is not installed: a module, a class or an object with `@hookimpl` functions.

    A later plugin with the same `name` replaces the earlier one. An invalid plugin gives a warning and is listed
    by `backends()` with its reason, as an installed one would be.
    """
    known = registry()
    source = PluginSource(name or known.unused_name(plugin))
    known.add(plugin, source)
    if source in known.rejected:
        warn(f"The {source} {known.rejected[source]}")


def collect(hook: str, kind: type[T], **arguments: object) -> Collected[T]:
    """Call a hook of every plugin, and gather their offers of this kind."""
    return registry().collect(hook, kind, arguments)


def highest_priority(candidates: Sequence[Offered[Ranked]], what: str, remedy: str) -> Offered[Ranked]:
    """Pick the winner among competing offers. A tie is an error, so that the order of loading decides nothing."""
    top = max(candidate.offer.priority for candidate in candidates)
    winners = [candidate for candidate in candidates if candidate.offer.priority == top]
    if len(winners) > 1:
        names = " and ".join(f"{winner.offer.name!r} ({winner.source})" for winner in winners)
        raise BackendError(f"Cannot choose {what}: {names} have the same priority, {top}. {remedy}")
    return winners[0]
