"""Keeps an optimizer's state in host memory, and brings it to the device for the update, a bucket at a time."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

import torch
from torch._utils import _take_tensors
from torch.optim import Optimizer

from anychip.arguments.choices import Choice, Choices
from anychip.contracts import Backend
from anychip.errors import SettingError
from anychip.layout.kernel_step import LocalShard
from anychip.layout.optimizer_kinds import optimized_weights, why_not_in_buckets
from anychip.plan import Plan
from anychip.portable.per_element import is_per_element

#: Of weights. AdamW's state for them is twice that, or six times with master weights.
_BUCKET_BYTES = 2**28
_EFFECTS = {
    "optimizer": "the state visits the device for each update",
    "parameters": "each block visits the device for its computation, and the host updates the weights",
}


@dataclass(eq=False)
class OffloadedState:
    optimizer: Optimizer
    local: LocalShard
    pins_memory: bool
    #: The host's tensors of state that is on the device just now, to be filled again.
    _lent: dict[tuple[torch.Tensor, str], torch.Tensor] = field(default_factory=dict)

    def step_in_buckets(self, step: Callable[[], None]) -> None:
        """Call `step` once for each bucket of weights, with only their gradients in sight."""
        gradients = {weight: weight.grad for weight in optimized_weights(self.optimizer) if weight.grad is not None}
        with ExitStack() as restore:
            for weight, gradient in gradients.items():
                restore.callback(setattr, weight, "grad", gradient)
                weight.grad = None
            for bucket in _take_tensors(gradients, _BUCKET_BYTES):
                with self._on_device({weight: gradients[weight] for weight in bucket}):
                    step()

    @contextmanager
    def _on_device(self, gradients: dict[torch.Tensor, torch.Tensor]) -> Iterator[None]:
        try:
            for weight, gradient in gradients.items():
                weight.grad, state = gradient, self.optimizer.state.get(weight, {})
                for key in [key for key, value in state.items() if is_per_element(value)]:
                    self._lent[weight, key] = state[key]
                    state[key] = state[key].to(weight.device, non_blocking=self.pins_memory)
            yield
        finally:
            for weight in gradients:
                weight.grad = None
                self.to_host(weight)

    @torch.no_grad()
    def to_host(self, weight: torch.Tensor) -> None:
        """Move a weight's state to the host. The copy is complete on return, since anyone may read the state."""
        state = self.optimizer.state.get(weight, {})
        for key in [key for key, value in state.items() if is_per_element(value)]:
            host = self._lent.pop((weight, key), None)
            if host is None or (host.dtype, host.shape) != (state[key].dtype, state[key].shape):
                host = torch.empty_like(state[key], device="cpu", pin_memory=self.pins_memory)
            self.local(weight, host).copy_(self.local(weight, state[key]))
            state[key] = host


def settle_offload(backend: Backend, choices: Choices, plan: Plan) -> Choices:
    """Return the choices as they hold on the backend, and say in the plan what becomes of the setting, or refuse it."""
    if not (choice := choices.get("offload")) or not choice.value:
        return choices
    if backend.device.type == "cpu":
        plan.record("offload", False, f"{choice.source} asks for it, but the whole run is on the host")
        return Choices(choices, offload=replace(choice, value=False))
    if backend.capabilities.lazy:
        raise _refusal(choice, f"the {backend.name} backend would run a graph for each bucket of weights")
    plan.record("offload", choice.value, f"chosen by {choice.source}; {_EFFECTS[choice.value]}")
    return choices


def offload_state(optimizer: Optimizer, local: LocalShard, backend: Backend, choices: Choices) -> OffloadedState | None:
    """`None` if the state need not be moved: it is to stay on the device, or the weights are on the host too."""
    if not (choice := choices.get("offload")) or not choice.value:
        return None
    if all(weight.is_cpu for weight in optimized_weights(optimizer)):
        return None
    if obstacle := why_not_in_buckets(optimizer):
        raise _refusal(choice, obstacle)
    return OffloadedState(optimizer, local, backend.capabilities.pinned_memory)


def _refusal(choice: Choice, obstacle: str) -> SettingError:
    return SettingError(
        f"{choice.source} asks to offload the optimizer's state, but {obstacle}. Turn offload off, and save memory "
        "with zero_1=True or fully_shard=True."
    )
