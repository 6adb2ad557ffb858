"""Decides whether a run is checked against the CPU, and what becomes of the finding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from anychip.batching.tensors import Batch, to_host
from anychip.checks.objective import Loss, Objective
from anychip.checks.verification.comparison import Finding, compare
from anychip.checks.verification.fallback_losses import FALLBACK_LOSSES
from anychip.checks.verification.preparation import REAL_LOSS
from anychip.contracts import Backend
from anychip.errors import BackendError, SettingError, warn
from anychip.plan import Plan

#: With verify="auto", how long the pass on the CPU may take.
_SECONDS = 60.0


@dataclass(frozen=True)
class Verifier:
    backend: Backend
    #: The `verify` setting, and who chose it.
    setting: bool | str
    source: str | None
    #: The kernels on offer that ask for a check.
    kernels: Sequence[str] = ()

    @property
    def is_wanted(self) -> bool:
        capabilities = self.backend.capabilities
        asked = (capabilities.needs_verification or self.kernels) if self.setting == "auto" else self.setting
        return bool(asked) and capabilities.real_results

    def announce(self, plan: Plan) -> None:
        backend, wanted = self.backend, self.is_wanted
        if self.setting and not backend.capabilities.real_results:
            reason = "this run only compiles, so there is nothing to compare"
        elif self.setting == "auto" and self.kernels:
            reason = f"the kernel {self.kernels[0]!r} asks for a check against the CPU"
        elif self.setting == "auto":
            reason = f"the {backend.name} backend {'asks' if wanted else 'does not ask'} for a check against the CPU"
        else:
            reason = f"chosen by {self.source}"
        plan.record("verification", "at the first step" if wanted else "off", reason)

    def verify(self, objective: Objective, batch: Batch, plan: Plan, losses: Mapping[str, Loss] | None = None) -> None:
        """Check the objective on rank 0's batch, if that is wanted. All ranks call this, and warn or raise alike."""
        if not self.is_wanted:
            return
        mesh, name = objective.placed.mesh, self.backend.name
        losses = losses or {REAL_LOSS: objective.loss, **FALLBACK_LOSSES}
        batch = mesh.world.broadcast_object(to_host(batch))
        finding = compare(objective, batch, losses, None if self.setting is True else _SECONDS)
        plan.record("verification", finding.status, finding.text)
        if finding.status == "failed":
            raise BackendError(
                f"The {name!r} backend does not compute what the CPU does: {finding.text}. No weight has changed. "
                f"{self._suspects()}{_remedy(finding)}, or train with ANYCHIP_BACKEND=cpu. To report it, send the "
                "backend's maintainers the output of `anychip doctor`. To train here regardless, set verify=False or "
                "ANYCHIP_VERIFY=0."
            )
        if finding.status == "marginal":
            warn(
                f"The {name!r} backend is further from the CPU than expected: {finding.text}. Training goes on; "
                "compare a short run with one on the CPU before you rely on it."
            )
        if finding.status == "skipped":
            problem = f"The {name!r} backend could not be checked against the CPU: {finding.text}."
            if self.setting is True:
                raise SettingError(f"{problem} {self.source} insists on the check; set it to 'auto' to train without.")
            warn(f"{problem} Training goes on unchecked.")

    def _suspects(self) -> str:
        names = " or ".join(map(repr, self.kernels))
        return f"The cause may be the kernel {names}, whose plugin ANYCHIP_PLUGINS can leave out. " if names else ""


def _remedy(finding: Finding) -> str:
    if finding.stage == "update":
        return "Try another optimizer or another release of torch"
    if finding.precision != "fp32":
        return "Try fp32, with the weights loaded in it too"
    return "Try another release of torch or of the device's libraries"
