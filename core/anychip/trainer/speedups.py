"""Finds which of the runtime's speed-ups are exact for this model and loss, and puts them around each pass."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from anychip.batching import any_batch, leaves, map_tensors
from anychip.checks import BatchKind, LabelRules
from anychip.checks.detection import tolerance
from anychip.checks.samples import samples
from anychip.contracts import Pass, Speedup, SpeedupContext
from anychip.errors import describe, warn
from anychip.randomness import restoring_rng
from anychip.trainer.loss_trials import Subject, undisturbed
from anychip.trainer.modes import is_training
from anychip.trainer.session import Session

logger = logging.getLogger(__name__)

# Unless they are asked for: with fewer weights than this a step is all overhead, and with fewer times the trial's
# data in the whole run they would not win the trial back.
_FEWEST_WEIGHTS = 1_000_000
_FEWEST_TRIALS = 20


@dataclass(frozen=True)
class Verdicts:
    """They are saved in checkpoints, so that a resumed run computes in the same way."""

    backend: str
    kind: BatchKind | None
    #: Why each is not used, or `None`.
    refusals: dict[str, str | None]

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "Verdicts":
        return cls(saved["backend"], saved["kind"] and BatchKind(**saved["kind"]), saved["refusals"])


class Speedups:
    def __init__(self, session: Session, *, training: bool, loss_only: bool, ignore_keys: Any = None) -> None:
        self._session, self._training, self._ignore_keys = session, training, ignore_keys
        self._loss_only = loss_only
        self._topic = "speed-up" if training else "evaluation speed-up"
        self._active: list[Speedup] = []
        self._kind: BatchKind | None = None
        self._unlike = 0

    def choose(self, batch: Any, batches: float, known: Verdicts | None, until: ExitStack) -> Verdicts | None:
        """All processes call this, each with its first batch of about so many."""
        parts = self._session.parts
        if not parts.speedups:
            return None
        made = self._create()
        usable = {name: each for name, each in made.items() if isinstance(each, Speedup)}
        if known and known.kind is None and parts.request.speedups:  # Nothing was tried, and now they are asked for.
            known = None
        if known is None or known.backend != parts.backend.name or known.refusals.keys() != usable.keys():
            known = self._try(usable, any_batch([batch], parts.groups.data), batches) if usable else None
        refusals = {**made, **(known.refusals if known else {})}
        for offer in parts.speedups:
            self._record(offer.name, refusals[offer.name], offer.reason)
            if refusals[offer.name] is None:
                until.enter_context(usable[offer.name].for_run())
                self._active.append(usable[offer.name])
        self._kind = known.kind if known else None
        return known

    @contextmanager
    def applied(self, batch: Any) -> Iterator[None]:
        if not self._active or self._kind is None:
            yield
            return
        # On a change of mode transformers resets forward methods, so not inside the pass.
        if self._training and not is_training(self._session.trainer.model):
            self._session.trainer.model.train()
        known = self._kind.has_columns_of(batch)
        alike = known and self._kind.is_padded_alike(batch)
        if not known or (self._kind.fillers and not alike):
            self._unlike += 1
            reason = "their columns or padding were not those of the trial, so they were computed in full"
            self._session.plan.record(f"{self._topic}s held back", f"{self._unlike} batches", reason)
        with _around(self._active if known else [], Pass(may_skip_padding=alike)):
            yield

    def _record(self, name: str, refusal: object, effect: str) -> None:
        plan, asked = self._session.plan, self._session.parts.request.speedups
        plan.record(f"{self._topic} {name}", "not used" if refusal else "used", str(refusal or effect))
        if refusal and self._training and isinstance(asked, tuple):
            warn(f"The speed-up {name!r} is not used: {refusal}.")

    def _create(self) -> dict[str, Speedup | str]:
        session, parts, trainer = self._session, self._session.parts, self._session.trainer
        if (obstacle := self._obstacle()) is not None:
            return {offer.name: obstacle for offer in parts.speedups}
        own_loss = trainer.compute_loss_func or trainer.label_smoother
        stock_step = not (own_loss or session.overrides("compute_loss") or session.overrides("training_step"))
        context = SpeedupContext(
            backend=parts.backend,
            request=parts.request,
            processes=parts.processes,
            plan=session.plan,
            model=trainer.model,
            training=self._training,
            loss_only=self._loss_only and stock_step,
        )
        made: dict[str, Speedup | str] = {}
        for offer in parts.speedups:
            try:
                made[offer.name] = offer.create(context)
            except Exception as error:
                made[offer.name] = f"it failed to start ({describe(error)})"
        # Processes may differ, as when a tracker hooks the model in the first alone, but they make the trial together.
        refusals = {name: each for name, each in made.items() if isinstance(each, str)}
        for theirs in reversed(parts.groups.world.all_gather_object(refusals)):
            made.update(theirs)
        return made

    def _obstacle(self) -> str | None:
        session, parts = self._session, self._session.parts
        small = sum(weight.numel() for weight in session.trainer.model.parameters()) < _FEWEST_WEIGHTS
        modules = [vars(module) for module in session.trainer.model.modules()]
        compiled = any(each.get("_compiled_call_impl") or "_orig_mod" in each["_modules"] for each in modules)
        obstacles = {
            "the model is too small to gain; speedups=True uses them anyway": small and not parts.request.speedups,
            "the model is sharded": parts.new_model_parallel is not None,
            "the model is compiled": compiled or (self._training and session.settings().compile is not None),
            "weights in half precision would hide a wrong gradient": session.has_half_precision_weights(),
            "prediction_step is overridden": not self._training and session.overrides("prediction_step"),
            "this run only compiles": not parts.backend.capabilities.real_results,
        }
        return next((reason for reason, holds in obstacles.items() if holds), None)

    def _try(self, usable: dict[str, Speedup], batch: Any, batches: float) -> Verdicts:
        session, name = self._session, self._session.parts.backend.name
        if not isinstance(batch, Mapping):
            return Verdicts(name, None, dict.fromkeys(usable, "a batch is not a dictionary, so nothing could be tried"))
        token = getattr(session.trainer.processing_class, "pad_token_id", None)
        padding = session.wanted_padding(1)
        try:
            kind = BatchKind.of(batch, padding if token is None else replace(padding, token=token))
            sample = kind.sample(batch) if kind.fillers else next(samples(batch, None, LabelRules())).whole
        except Exception:
            logger.debug("No sample could be cut from a batch", exc_info=True)
            return Verdicts(name, None, dict.fromkeys(usable, "a batch cannot be cut by rows, so nothing was tried"))
        if not session.parts.request.speedups and batches * _size(batch) < _FEWEST_TRIALS * _size(sample):
            return Verdicts(name, None, dict.fromkeys(usable, "the run is too short to win back the trial"))
        with undisturbed(session, session.trainer.model, self._training):
            return Verdicts(
                name, kind, self._compare(usable, sample, Pass(may_skip_padding=bool(kind.fillers), trial=True))
            )

    def _compare(self, usable: dict[str, Speedup], sample: Any, how: Pass) -> dict[str, str | None]:
        """All together first, which is the only pass that most models need."""
        expected = self._measure([], sample, how)
        if isinstance(expected, str) or not all(each.isfinite().all() for each in expected):
            expected = "the loss could not be tried on a few rows"
        if problem := self._session.parts.groups.world.broadcast_object(isinstance(expected, str) and expected):
            return dict.fromkeys(usable, problem)

        def fault_of(names: Sequence[str]) -> str | None:
            found = self._measure([usable[name] for name in names], sample, how)
            fault = found if isinstance(found, str) else _difference(found, expected)
            return self._session.parts.groups.world.broadcast_object(fault)

        if fault_of(list(usable)) is None:
            return self._session.parts.groups.world.broadcast_object({n: each.idle() for n, each in usable.items()})
        refusals: dict[str, str | None] = {}
        for name in usable:
            fault = fault_of([*(other for other, refusal in refusals.items() if refusal is None), name])
            refusals[name] = self._session.parts.groups.world.broadcast_object(fault or usable[name].idle())
        return refusals

    def _measure(self, speedups: list[Speedup], sample: Any, how: Pass) -> list[torch.Tensor] | str:
        trainer, batch = self._session.trainer, map_tensors(torch.clone, sample)
        try:
            with restoring_rng(self._session.parts.backend), _around(speedups, how):
                if self._training:
                    return [Subject(self._session, trainer.model, True).measure(batch)]
                outputs = trainer.prediction_step(trainer.model, batch, self._loss_only, ignore_keys=self._ignore_keys)
                return [leaf.cpu() for leaf in leaves(outputs) if isinstance(leaf, torch.Tensor)]
        except Exception as error:
            logger.debug("A speed-up failed on a sample", exc_info=True)
            return f"it failed on a few rows ({describe(error).splitlines()[0]})"


@contextmanager
def _around(speedups: list[Speedup], how: Pass) -> Iterator[None]:
    """The first is entered last, so that where two replace the same thing it has its way."""
    with ExitStack() as stack:
        for speedup in reversed(speedups):
            stack.enter_context(speedup.for_pass(how))
        yield


def _size(batch: Any) -> int:
    return sum(leaf.numel() for leaf in leaves(batch) if isinstance(leaf, torch.Tensor))


def _difference(found: Any, expected: Any) -> str | None:
    if [each.shape for each in found] != [each.shape for each in expected]:
        return "it changed the outputs' shapes"
    for ours, theirs in zip(found, expected, strict=True):
        error, size = (ours.double() - theirs.double()).norm(), theirs.double().norm()
        if not error <= tolerance(False) * size:
            return f"it changed the result on a few rows, by {float(error / size):.0e} of its size"
    return None
