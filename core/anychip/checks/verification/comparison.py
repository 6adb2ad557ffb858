"""Runs both sides, and judges the difference. Every rank arrives at the same finding."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import torch

from anychip.batching.tensors import Batch, example_count
from anychip.checks.objective import Loss, Objective
from anychip.checks.probe import PassFailed, gradients_set_aside, relative
from anychip.checks.verification.paired_passes import PairedPasses
from anychip.checks.verification.preparation import CannotCompare, first_examples, prepare
from anychip.checks.verification.tolerances import (
    FP32_BITS,
    UPDATE,
    Tolerance,
    rounding_noise,
    significant_bits,
    stored_bits,
    tolerance_for,
)
from anychip.checks.verification.tracing import Trace
from anychip.checks.verification.updates import update_errors
from anychip.layout.optimizer_kinds import optimized_weights
from anychip.layout.placed_model import PlacedModel
from anychip.randomness import restoring_rng

Status = Literal["skipped", "passed", "marginal", "failed"]
_SEVERITY = ("skipped", "passed", "marginal", "failed")
_LOSS = "<loss>"
_ROUNDING_DRAWS = 4


@dataclass(frozen=True)
class Finding:
    status: Status
    #: What was compared and how it came out, as a clause.
    text: str
    #: For a mismatch, where it arose, and in which precision.
    stage: Literal["forward", "backward", "update"] | None = None
    precision: str | None = None
    #: For each precision and for the update: the error that came closest to its limit, and that limit.
    errors: Mapping[str, tuple[float, float]] = field(default_factory=dict)


def compare(objective: Objective, batch: Batch, losses: Mapping[str, Loss], seconds: float | None = None) -> Finding:
    """Compare the device with the CPU under the first of `losses` that the host can compute in `seconds`.

    The weights, the gradients, the buffers and the random generators are left as they were.
    """
    placed = objective.placed
    weights = [*placed.model.parameters(), *optimized_weights(objective.optimizer)]
    with gradients_set_aside(weights), restoring_rng(placed.backend):
        try:
            return _on_examples_that_fit(*prepare(objective, batch, losses, seconds), example_count(batch))
        except (CannotCompare, PassFailed) as obstacle:
            return Finding("skipped", str(obstacle))


def _on_examples_that_fit(passes: PairedPasses, notes: list[str], full_size: int) -> Finding:
    placed = passes.device.placed
    while True:
        try:
            return _Comparison(passes, notes).run(full_size)
        except PassFailed as failure:
            if not failure.out_of_memory or (size := example_count(passes.batch)) == 1:
                raise CannotCompare(f"a pass failed ({failure})") from None
        placed.model.zero_grad()
        placed.release_memory()
        passes = replace(passes, batch=first_examples(passes.batch, size // 2))
        notes = [*notes, "cut down for lack of memory"]


@dataclass(frozen=True)
class _DevicePrecision:
    name: str
    mixed: bool
    bits: int


def _precisions_to_check(placed: PlacedModel) -> list[_DevicePrecision]:
    """The run's own comes last. Before it comes fp32, in which a fault is not hidden by rounding."""
    stored, precision = stored_bits(placed.model), placed.precision
    plain = _DevicePrecision("fp32" if stored == FP32_BITS else "the weights' half precision", False, stored)
    if precision.name == "fp32":
        return [plain]
    own = _DevicePrecision(precision.name, True, min(stored, significant_bits(precision)))
    # It would be compiled for this alone, or might run out of memory where that cannot be survived.
    costly = placed.backend.capabilities.static_shapes or placed.mesh.shards_models
    return [own] if costly or stored < FP32_BITS else [plain, own]


class _Comparison:
    def __init__(self, passes: PairedPasses, notes: list[str]) -> None:
        self._passes, self._probe, self._reference = passes, passes.device, passes.host.model
        self._notes = list(dict.fromkeys(notes))
        self._loss, self._gradients = passes.on_host()
        self._norm = math.hypot(*(float(gradient.norm()) for gradient in self._gradients.values()))
        self._closest: dict[str, tuple[float, float]] = {}
        self._scale = 1.0
        if not all(self._probe.world.all_gather_object(math.isfinite(self._loss + self._norm))):
            raise CannotCompare("the first batch's loss or gradients are not finite on the CPU")

    def run(self, full_size: int) -> Finding:
        *extra, own = _precisions_to_check(self._probe.placed)
        findings = []
        for precision in extra:
            try:
                findings.append(self._check_passes(precision))
            except PassFailed:
                self._notes.append(f"in {own.name} only, since the device could not run {precision.name}")
        if not any(found.status == "failed" for found in findings):
            findings.append(self._check_passes(own))
        if (optimizer := self._probe.objective.optimizer) is not None and findings[-1].status != "failed":
            findings += self._check_update(optimizer)

        worst = max(findings, key=lambda found: _SEVERITY.index(found.status))
        text = worst.text if worst.status != "passed" else "; ".join(found.text for found in findings)
        size = example_count(self._passes.batch)
        part = f"{size} of the first batch's {full_size}" if size < full_size else f"the first batch of {size}"
        return replace(worst, text=", ".join([text, f"on {part} examples", *self._notes]), errors=self._closest)

    def _check_passes(self, precision: _DevicePrecision) -> Finding:
        tolerance = tolerance_for(precision.bits)
        loss, self._scale = self._passes.on_device(precision.mixed)
        errors = self._errors(loss, self._passes.device_gradients(self._scale), tolerance)
        limits = self._limits(errors, tolerance, precision.bits)
        status, name = self._judge(precision.name, errors, limits)
        if status == "passed":
            return Finding(status, f"in {precision.name} the loss and gradients are within {max(errors.values()):.0e}")

        module, direction = self._locate(precision, tolerance, errors, limits) or (name, "backward")
        what = "the loss" if name == _LOSS else f"the gradient of {self._named(name)}"
        text = (
            f"in {precision.name} the first module that differs is {self._named(module)}, in its {direction} pass, and "
            f"{what} {_off_by(errors[name], limits[name])}"
        )
        return Finding(status, text, "forward" if direction == "forward" else "backward", precision.name)

    def _limits(self, errors: dict[str, float], tolerance: Tolerance, bits: int) -> dict[str, Tolerance]:
        """The tolerance, widened for the modules whose gradients rounding alone moves that far on the CPU.

        Rounding may send a token to another expert. That is rare and could happen in any layer, so this draws
        several times, and a module is excused by the same module of any layer.
        """
        limits = dict.fromkeys(errors, tolerance)
        for seed in range(_ROUNDING_DRAWS):
            if all(errors[name] <= limits[name].marginal for name in errors):
                break
            loss, gradients = self._passes.on_host(partial(rounding_noise, self._reference, bits, seed))
            by_role: dict[str, float] = defaultdict(float)
            for name, error in self._errors(loss, gradients.items(), tolerance).items():
                by_role[_role(name)] = max(by_role[_role(name)], error)
            limits = {name: limit.widened(by_role[_role(name)]) for name, limit in limits.items()}
            del gradients
        return limits

    def _errors(
        self, loss: float, gradients: Iterable[tuple[str, torch.Tensor]], tolerance: Tolerance
    ) -> dict[str, float]:
        """Relative errors of the loss and of each module's gradients: the worst that any rank has."""
        differences = {name: float(gradient.norm()) for name, gradient in self._gradients.items()}
        sizes = dict(differences)
        for name, gradient in gradients:
            differences[name] = float((gradient - self._gradients.get(name, 0.0)).norm())
        by_module: dict[str, list[str]] = defaultdict(list)
        for name in differences:
            by_module[name.rpartition(".")[0]].append(name)
        # A gradient that is zero but for rounding is measured against the others.
        floor = self._norm * tolerance.marginal / 10
        errors = {_LOSS: relative(abs(loss - self._loss), max(abs(self._loss), 1.0))}
        for module, names in by_module.items():
            size = max(math.hypot(*(sizes.get(name, 0.0) for name in names)), floor)
            errors[module] = relative(math.hypot(*(differences[name] for name in names)), size)
        return self._worst_of_all(errors)

    def _worst_of_all(self, errors: dict[str, float]) -> dict[str, float]:
        worst: dict[str, float] = {}
        for theirs in self._probe.world.all_gather_object(errors):
            worst.update({name: max(error, worst.get(name, 0.0)) for name, error in theirs.items()})
        return worst

    def _judge(self, topic: str, errors: dict[str, float], limits: dict[str, Tolerance]) -> tuple[Status, str]:
        gross = [name for name in errors if errors[name] > limits[name].gross]
        name = max(gross or errors, key=lambda name: errors[name] / limits[name].marginal)
        self._closest[topic] = (errors[name], limits[name].marginal)
        return "failed" if gross else "marginal" if errors[name] > limits[name].marginal else "passed", name

    def _locate(
        self, precision: _DevicePrecision, tolerance: Tolerance, errors: dict[str, float], limits: dict[str, Tolerance]
    ) -> tuple[str, str] | None:
        """Find the first module that differs. Both passes are run again, so a device that is right pays nothing."""
        ours, theirs = Trace(self._reference), Trace(self._probe.model)
        try:
            self._passes.on_host(ours.recording)
            self._scale = self._passes.on_device(precision.mixed, theirs.recording)[1]
            theirs.unscale(self._scale)
            wrong = {name for name, error in errors.items() if error > limits[name].marginal}
            found = ours.first_difference(theirs, tolerance.marginal / 2, wrong)
        except PassFailed:
            found = None
        found = next(filter(None, self._probe.world.all_gather_object(found)), None)
        return found or (("", "forward") if errors[_LOSS] > limits[_LOSS].marginal else None)

    def _check_update(self, optimizer: torch.optim.Optimizer) -> list[Finding]:
        kind = type(optimizer).__name__
        try:
            with self._probe.failing_together():
                errors = update_errors(self._probe.placed, optimizer, self._scale)
        except PassFailed as failure:
            self._notes.append(f"without an update, since a copy of {kind} could not make one on both ({failure})")
            return []
        if not (errors := self._worst_of_all(errors)):
            return []
        status, _ = self._judge("update", errors, dict.fromkeys(errors, UPDATE))
        if status == "passed":
            return [Finding(status, f"{kind}'s update agrees")]
        first = next(name for name, error in errors.items() if error > UPDATE.marginal)
        text = (
            f"the first module that differs is {self._named(first.rpartition('.')[0])}, where from identical "
            f"gradients {kind}'s update of {first!r} {_off_by(errors[first], UPDATE)}"
        )
        return [Finding(status, text, "update")]

    def _named(self, module: str) -> str:
        kind = type(self._reference.get_submodule(module)).__name__
        return f"{module!r} ({kind})" if module else f"the model itself ({kind})"


def _role(module: str) -> str:
    return re.sub(r"\.\d+\b", "", module)


def _off_by(error: float, tolerance: Tolerance) -> str:
    if math.isinf(error):
        return "is not finite"
    return f"is off by {error:.1%} where rounding explains {tolerance.marginal:.1%}"
