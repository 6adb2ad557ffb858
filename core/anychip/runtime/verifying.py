"""Whether a run is checked against the CPU, and what becomes of the finding."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from anychip.batching import map_tensors
from anychip.checks.verification import MODEL_LOSSES, Call, Finding, Subject, compare
from anychip.checks.verification.passes import Context, Loss
from anychip.contracts import ModelParallel
from anychip.errors import BackendError, SettingError, warn
from anychip.plan import Plan
from anychip.runtime.parts import Parts

#: With verify="auto", how long the pass on the CPU may take.
_SECONDS = 60.0


def wants_verification(parts: Parts) -> bool:
    capabilities, verify = parts.backend.capabilities, parts.request.verify
    return capabilities.real_results and (capabilities.needs_verification if verify == "auto" else bool(verify))


def announce_verification(parts: Parts) -> None:
    backend, wanted = parts.backend, wants_verification(parts)
    if parts.request.verify != "auto" and (backend.capabilities.real_results or not parts.request.verify):
        reason = f"chosen by {parts.choices['verify'].source}"
    elif not backend.capabilities.real_results:
        reason = "this run only compiles, so there is nothing to compare"
    else:
        reason = f"the {backend.name} backend {'asks' if wanted else 'does not ask'} for a check against the CPU"
    parts.plan.record("verification", "at the first step" if wanted else "off", reason)


def subject_for(
    parts: Parts,
    model: nn.Module,
    sharding: ModelParallel,
    batch: Any,
    optimizer: torch.optim.Optimizer | None,
    losses: Mapping[str, Loss] = MODEL_LOSSES,
    autocast: Context | None = None,
) -> Subject:
    """Every process takes the first one's batch, as sharded layers need."""
    return Subject(
        model=model,
        batch=parts.groups.world.broadcast_object(map_tensors(lambda tensor: tensor.detach().cpu(), batch)),
        losses=losses,
        optimizer=optimizer,
        backend=parts.backend,
        precision_name=parts.precision_name,
        precision=parts.precision,
        autocast=autocast or parts.autocast,
        world=parts.groups.world,
        sharding=sharding,
        neighbours=parts.processes.local_size,
        seconds=None if parts.request.verify is True else _SECONDS,
    )


def verify(parts: Parts, subject: Subject, plan: Plan) -> None:
    """Every process calls this, and all warn or raise alike."""
    finding, name = compare(subject), parts.backend.name
    plan.record("verification", finding.status, finding.text)
    if finding.status == "failed":
        raise BackendError(
            f"The {name!r} backend does not compute what the CPU does: {finding.text}. No weight has changed. "
            f"{_remedy(finding)}, or train with ANYCHIP_BACKEND=cpu. To report it, send the backend's maintainers the "
            "output of `anychip doctor`. To train here regardless, set verify=False or ANYCHIP_VERIFY=0."
        )
    if finding.status == "marginal":
        warn(
            f"The {name!r} backend is further from the CPU than expected: {finding.text}. Training goes on; compare "
            "a short run with one on the CPU before you rely on it."
        )
    if finding.status == "skipped":
        problem = f"The {name!r} backend could not be checked against the CPU: {finding.text}."
        if parts.request.verify is True:
            source = parts.choices["verify"].source
            raise SettingError(f"{problem} {source} insists on the check; set it to 'auto' to train without.")
        warn(f"{problem} Training goes on unchecked.")


def _remedy(finding: Finding) -> str:
    if finding.stage == "update":
        return "Try another optimizer or another release of torch"
    if finding.precision != "fp32":
        return "Try fp32, with the weights loaded in it too"
    return "Try another release of torch or of the device's libraries"


class FirstCalls:
    """Keeps what a hand-written loop first gives each model, for a check just before the first update.

    Any earlier, the check would run inside the loop's autocast, or disturb gradients that are not finished.
    """

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._waiting: dict[nn.Module, tuple[ModelParallel, RemovableHandle]] = {}
        self._inputs: dict[nn.Module, Call] = {}

    def watch(self, model: nn.Module, sharding: ModelParallel) -> None:
        def note(module: nn.Module, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
            if module is model and torch.is_grad_enabled():  # A copy of the model has the hook too.
                self._inputs[model] = map_tensors(lambda tensor: tensor.detach().clone(), Call(args, keywords))
                self._waiting[model][1].remove()

        trained = any(weight.requires_grad for weight in model.parameters())
        if wants_verification(self._parts) and trained and model not in self._waiting:
            self._waiting[model] = (sharding, model.register_forward_pre_hook(note, with_kwargs=True))

    def verify(self, optimizer: torch.optim.Optimizer) -> None:
        """Check the models that the optimizer is about to change."""
        if not self._waiting:
            return
        optimized = {weight for group in optimizer.param_groups for weight in group["params"]}
        for model in [model for model in self._waiting if not optimized.isdisjoint(model.parameters())]:
            sharding, hook = self._waiting.pop(model)
            hook.remove()
            subject = subject_for(self._parts, model, sharding, self._inputs.pop(model, None), optimizer)
            verify(self._parts, subject, self._parts.plan)
