"""One forward and backward pass, on the host or on the device. Every process makes the same passes."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from anychip.batching import leaves, map_tensors, to_device
from anychip.checks.measuring import repeatable
from anychip.checks.verification.twin import Twin, on_host
from anychip.contracts import Backend, Collectives, ModelParallel, Precision
from anychip.errors import describe

logger = logging.getLogger(__name__)

T = TypeVar("T")
#: From the model, a batch and the device that both are on.
Loss = Callable[[nn.Module, Any, torch.device], torch.Tensor]
Context = Callable[[], AbstractContextManager[object]]

_HOST = torch.device("cpu")
_LOSS_SCALES = (2.0**16, 2.0**12, 2.0**8, 2.0**4, 1.0)


class Call(NamedTuple):
    """A batch for a model that takes more than keywords."""

    args: tuple[Any, ...]
    keywords: dict[str, Any]


def _outputs(model: nn.Module, batch: Any) -> Any:
    return model(*batch.args, **batch.keywords) if isinstance(batch, Call) else model(**batch)


def _own_loss(model: nn.Module, batch: Any, device: torch.device) -> torch.Tensor:
    outputs = _outputs(model, batch)
    return torch.mean(outputs["loss"] if isinstance(outputs, Mapping) else outputs.loss)


def _distance_from_a_target(model: nn.Module, batch: Any, device: torch.device) -> torch.Tensor:
    found = [leaf for leaf in leaves(_outputs(model, batch)) if getattr(leaf, "requires_grad", False)]
    output: torch.Tensor = next((leaf for leaf in found if leaf.ndim), found[0]).float()
    target = torch.arange(output.shape[-1] if output.ndim else 1).cos().to(device)
    return (output - target).square().mean()


#: For when the real loss is not known, or cannot be computed on the host.
MODEL_LOSSES: dict[str, Loss] = {"the model's own loss": _own_loss, "a made-up loss": _distance_from_a_target}


@dataclass(frozen=True, kw_only=True)
class Subject:
    """What is to be checked. `batch` is on the host, and the same in every process."""

    model: nn.Module
    batch: Any
    #: By name. The first that works on the host is used.
    losses: Mapping[str, Loss]
    optimizer: torch.optim.Optimizer | None
    backend: Backend
    precision_name: str
    precision: Precision
    #: The context in which the model computes in that precision.
    autocast: Context
    world: Collectives
    sharding: ModelParallel
    #: The processes that share this host's memory.
    neighbours: int = 1
    #: How long the pass on the host may take. `None` is no limit.
    seconds: float | None = None

    @property
    def is_sharded(self) -> bool:
        return type(self.sharding) is not ModelParallel


class PassFailed(Exception):
    """Raised in every process, when a pass failed in any."""

    def __init__(self, reason: str, out_of_memory: bool = False) -> None:
        super().__init__(reason)
        self.out_of_memory = out_of_memory


def together(subject: Subject, work: Callable[[], T]) -> T:
    failure = None
    try:
        result = work()
    except Exception as error:
        logger.debug("A pass of the verification failed", exc_info=True)
        full = isinstance(error, torch.OutOfMemoryError | MemoryError) or subject.backend.is_out_of_memory(error)
        failure = (describe(error).splitlines()[0][:200], full)
    if failure := next(filter(None, subject.world.all_gather_object(failure)), None):
        raise PassFailed(*failure)
    return result


@contextmanager
def gradients_set_aside(model: nn.Module) -> Iterator[None]:
    before = {weight: weight.grad for weight in model.parameters()}
    try:
        yield
    finally:
        for weight, gradient in before.items():
            weight.grad = gradient


@dataclass(frozen=True)
class Passes:
    """The same computation for both sides."""

    subject: Subject
    twin: Twin
    batch: Any
    loss: Loss
    #: False where training draws noise that is not dropout, which two devices would draw differently.
    training: bool = True

    def with_batch(self, batch: Any) -> "Passes":
        return replace(self, batch=batch)

    @contextmanager
    def _undisturbed(self, model: nn.Module) -> Iterator[None]:
        with repeatable(model, self.subject.backend), torch.enable_grad():
            model.train(self.training)
            yield

    def _for_the_host(self, tensor: torch.Tensor) -> torch.Tensor:
        narrowed = tensor.dtype is torch.float64 and not self.subject.backend.capabilities.float64
        return on_host(tensor.float() if narrowed else tensor)

    def on_host(self, around: Context = nullcontext) -> tuple[float, dict[str, torch.Tensor]]:
        """The loss, and the gradients by name."""

        def work() -> float:
            self.twin.take_gradients()
            with self._undisturbed(self.twin.model), self.twin.lent(), around():
                loss = self.loss(self.twin.model, map_tensors(self._for_the_host, self.batch), _HOST)
                loss.backward()
            return loss.item()

        return together(self.subject, work), self.twin.take_gradients()

    def on_device(self, mixed: bool, around: Context = nullcontext) -> tuple[float, float]:
        """The loss, and the factor on the gradients, which are left in the model."""
        subject = self.subject
        scales = _LOSS_SCALES if mixed and subject.precision.needs_loss_scaling else (1.0,)
        for scale in scales:

            def work(scale: float = scale) -> float:
                with around():
                    return self._device_pass(mixed, scale)

            # The other processes may be waiting inside a sharded model, so an error there must end this one.
            loss = work() if subject.is_sharded else together(subject, work)
            if scale == scales[-1] or all(subject.world.all_gather_object(self._gradients_are_finite())):
                break
        return loss, scale

    def _device_pass(self, mixed: bool, scale: float) -> float:
        subject, model, backend = self.subject, self.subject.model, self.subject.backend
        model.zero_grad()
        with self._undisturbed(model), nullcontext() if mixed else backend.exact():
            with subject.autocast() if mixed else nullcontext():
                loss = self.loss(model, to_device(map_tensors(torch.clone, self.batch), backend), backend.device)
            (loss.float() * scale).backward()
            subject.sharding.finish_gradients(model)
            backend.end_step()
        return loss.item()

    def _gradients_are_finite(self) -> bool:
        gradients = [weight.grad for weight in self.subject.model.parameters() if weight.grad is not None]
        return all(self.subject.sharding.local(each).cpu().to_dense().isfinite().all() for each in gradients)

    def device_gradients(self, scale: float) -> Iterator[tuple[str, torch.Tensor]]:
        """Whole and on the host, one at a time."""
        for name, weight in self.subject.model.named_parameters():
            if weight.grad is not None:
                yield name, on_host(self.subject.sharding.gather(name, weight.grad)).to_dense().div_(scale)


@contextmanager
def rounding_noise(model: nn.Module, bits: int, seed: int) -> Iterator[None]:
    """Disturbs each layer's output as rounding to `bits` would, to show how much the model makes of that."""
    generator = torch.Generator().manual_seed(seed)
    size = 2.0 ** -min(bits - 1, 20)  # In fp32, the order of long sums matters more than the last bit.

    def disturb(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor
        return tensor * torch.empty(tensor.shape).uniform_(1 - size, 1 + size, generator=generator)

    layers = [module for module in model.modules() if next(module.children(), None) is None]
    hooks = [layer.register_forward_hook(lambda _, __, output: map_tensors(disturb, output)) for layer in layers]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
