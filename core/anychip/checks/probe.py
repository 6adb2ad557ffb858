"""Runs passes that leave no trace, and compares their results. Every check computes its passes here."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import TypeVar

import torch
from torch import nn

from anychip.attributes import replaced
from anychip.batching.tensors import Batch, map_tensors, same_values
from anychip.checks.index_guard import IndexGuard
from anychip.checks.model_slice import FULL_MODEL, ModelSlice, weight_count
from anychip.checks.objective import Objective
from anychip.checks.sketches import sketching_gradients
from anychip.checks.verification.dequantising import quantised_layers
from anychip.contracts import Backend
from anychip.errors import describe
from anychip.layout.device_scope import on_the_host
from anychip.layout.forward_scope import ContextFactory
from anychip.layout.host_twin import host_twin, is_probed_on_the_host
from anychip.layout.optimizer_kinds import optimized_weights
from anychip.layout.together import failing_together
from anychip.randomness import RngState, restoring_rng, rng_state

logger = logging.getLogger(__name__)

T = TypeVar("T")

HOST = torch.device("cpu")
#: The relative error in fp32 is below 1e-5 when two passes compute the same, and above 1e-4 when they do not.
FP32_TOLERANCE = 5e-5
_HALF_PRECISION_TOLERANCE = 5e-2
#: One weight's gradient may be off by this many tolerances of its own norm, plus this share of one of the full norm.
_OF_ITS_OWN, _OF_THE_FULL = 10, 0.02
#: A model with this many weights is probed on a slice first.
_LARGE_MODEL = 100_000_000
#: What one block makes of the padding may reach the tokens only in the next.
_SLICE_DEPTH = 2


class PassFailed(Exception):
    """Raised on every rank when a probe's pass has failed on any."""

    def __init__(self, reason: str, out_of_memory: bool = False) -> None:
        super().__init__(reason)
        self.out_of_memory = out_of_memory


class Probe:
    """An objective on its placed model, or on a host model. All ranks make the same calls, and get the same answers."""

    def __init__(
        self,
        objective: Objective,
        host_model: nn.Module | None = None,
        *,
        mixed: bool = False,
        model_slice: ModelSlice = FULL_MODEL,
    ) -> None:
        """With `mixed`, its passes are in the run's precision and not in fp32."""
        self.objective, self._mixed, self.model_slice = objective, mixed, model_slice
        self.placed = placed = objective.placed
        self.on_host = host_model is not None
        self.model = placed.model if host_model is None else host_model
        self.world = placed.mesh.world
        self.tolerance = _HALF_PRECISION_TOLERANCE if mixed or placed.has_coarse_weights else FP32_TOLERANCE
        #: Whether a pass drew random numbers although dropout was off, as NEFTune does.
        self.drew_noise = False
        #: Set to run in evaluation mode, which silences most such noise.
        self.in_evaluation_mode = False
        self._sketch_sizes = [1]

    @contextmanager
    def undisturbed(self, *, mixed: bool = False) -> Iterator[None]:
        """The context of one pass: without dropout, in fp32 unless `mixed`, and leaving no trace but gradients."""
        objective, backend, precision = self.objective, self.placed.backend, self.placed.precision
        with restoring_rng(backend), repeatable(self.model), objective.probing(), ExitStack() as stack:
            for other in objective.other_models:
                stack.enter_context(repeatable(other))
                stack.enter_context(gradients_set_aside(other.parameters()))
            stack.enter_context(precision.restoring_state() if mixed else precision.suspended())
            if self.on_host:
                stack.enter_context(on_the_host())
            elif not mixed:
                stack.enter_context(backend.exact())
            objective.set_mode(self.model)
            if self.in_evaluation_mode:
                self.model.eval()
            before = _generators(backend)
            with torch.set_grad_enabled(objective.training), self.model_slice.applied(self.model):
                yield
            self.drew_noise = self.drew_noise or not same_values(before, _generators(backend))

    def failing_together(self) -> AbstractContextManager[None]:
        """A context in which an error on any rank is a `PassFailed` on all."""

        def explain(error: Exception) -> PassFailed:
            logger.debug("A probe's pass failed", exc_info=True)
            is_full = isinstance(error, torch.OutOfMemoryError | MemoryError)
            reason = describe(error).splitlines()[0][:200]
            return PassFailed(reason, is_full or self.placed.backend.is_out_of_memory(error))

        return failing_together(self.world, explain=explain)

    def run(self, compute: Callable[[Batch], T], batch: Batch, around: ContextFactory = nullcontext) -> T:
        """Compute something from a copy of the batch, and put back the gradients that the weights had."""
        weights = [*self.model.parameters(), *optimized_weights(self.objective.optimizer)]
        hidden = self.placed.hidden_from_data_parallel()
        with (
            self.failing_together(),
            gradients_set_aside(weights),
            self._releasing_after_failure(),
            hidden,
            self.undisturbed(mixed=self._mixed),
            self.objective.autocast() if self._mixed else nullcontext(),
            self._surviving_bad_indices(),
            self.objective.sparing_outputs(),
            around(),
        ):
            return compute(map_tensors(torch.clone, batch))

    @contextmanager
    def _releasing_after_failure(self) -> Iterator[None]:
        """A sharded model must not carry a failed pass's state into the next."""
        try:
            yield
        except Exception:
            self.placed.sharding.release(self.placed.model)
            raise

    def _surviving_bad_indices(self) -> AbstractContextManager[object]:
        """transformers' own losses know the labels that a sample is given, and the host raises by itself."""
        backend = self.placed.backend
        is_safe = self.on_host or backend.device == HOST or backend.capabilities.lazy
        return nullcontext() if is_safe or not self.objective.label_rules.custom_loss else IndexGuard()  # type: ignore[no-untyped-call]

    def measure(self, batch: Batch, around: ContextFactory = nullcontext) -> torch.Tensor:
        """A sketch of the batch's gradients in training, and its loss in evaluation."""
        return self.run(self._gradients_or_loss, batch, around)

    def loss(self, batch: Batch, around: ContextFactory = nullcontext) -> torch.Tensor:
        """This rank's loss alone. A sharded model's gradients would mix in the other ranks'."""
        value = self.run(torch.no_grad()(self._loss), batch, around).cpu().double()
        self.placed.sharding.release(self.placed.model)
        return value

    def _loss(self, batch: Batch) -> torch.Tensor:
        return self.objective.loss(self.model, batch, HOST) if self.on_host else self.objective.step_loss(batch)

    def _gradients_or_loss(self, batch: Batch) -> torch.Tensor:
        if not self.objective.training:
            return self._loss(batch).cpu().double()
        self.placed.sharding.release(self.placed.model)  # Else the model may show gathered weights as its own.
        weights = self.model_slice.named_parameters(self.model).values()
        loss = self._loss(batch)
        with sketching_gradients(weights, self.placed.sharding.local) as sketches:
            loss.backward()
        if not self.on_host:
            self.placed.backend.end_step()  # Otherwise a lazy device repeats the pass for each sketch that is read.
        self._sketch_sizes = [len(each) for each in sketches]
        result = torch.cat([each.cpu() for each in sketches]).double()
        is_complete = self.placed.sharding.averages_gradients and not self.on_host
        return result if is_complete else self.placed.mesh.context.all_reduce(result, "mean")

    def norm(self, result: torch.Tensor) -> float:
        """The norm over all ranks, each of which may hold another shard of the result."""
        return math.sqrt(self.world.sum_numbers([float(result.double().square().sum())])[0])

    def is_finite(self, *results: torch.Tensor) -> bool:
        return all(math.isfinite(self.norm(result)) for result in results)

    def error(self, found: torch.Tensor, expected: torch.Tensor) -> float:
        """The relative error of `found`, which is infinite if it has another shape."""
        difference = found.double() - expected.double() if found.shape == expected.shape else torch.tensor(math.inf)
        return relative(self.norm(difference), self.norm(expected))

    def agree(self, found: torch.Tensor, expected: torch.Tensor) -> bool:
        return self.error(found, expected) <= self.tolerance

    def agree_in_each_weight(self, found: torch.Tensor, expected: torch.Tensor) -> bool:
        """Compare two measurements weight by weight too, since a small term of the loss may reach only a few."""
        if not self.agree(found, expected):
            return False
        parts = [part for each in (found - expected, expected) for part in each.reshape(-1).split(self._sketch_sizes)]
        squares = self.world.sum_numbers([float(part.square().sum()) for part in parts])
        differences, norms = torch.tensor(squares, dtype=torch.float64).sqrt().view(2, -1)
        return bool((differences <= self.tolerance * (_OF_ITS_OWN * norms + _OF_THE_FULL * norms.norm())).all())


def _generators(backend: Backend) -> RngState:
    """The generators' state, with Python's 625 numbers as one, which is far quicker to compare."""
    state = rng_state(backend)
    return {**state, "python": hash(state["python"])}


def decide(objective: Objective, check: Callable[[Probe], T], passed: Callable[[T], bool | None]) -> T:
    """Run a check on the cheapest probe that can run it. `passed` gives `None` for one that could not be run.

    What does not pass on a slice is left to the full model.
    """
    for probe in _probes(objective):
        found = check(probe)
        if objective.training and not passed(found) and any(probe.world.all_gather_object(probe.drew_noise)):
            probe.in_evaluation_mode = True
            found = check(probe)
        if passed(found) or (passed(found) is not None and not probe.model_slice.left_out):
            break
    return probe.world.broadcast_object(found)


def _probes(objective: Objective) -> Iterator[Probe]:
    """Yield the probes that could run a check, cheapest first."""
    placed, model = objective.placed, objective.placed.model
    is_plain = all(placed.sharding.local(weight) is weight for weight in model.parameters())
    twin = host_twin(model) if is_probed_on_the_host(placed.backend.capabilities) and is_plain else None
    if (model_slice := _slice_to_probe(objective)).left_out:
        yield Probe(objective, twin, model_slice=model_slice)
    if twin is not None:
        yield Probe(objective, twin)
    yield Probe(objective)
    if placed.precision.name != "fp32":  # Kernels such as flash attention refuse fp32.
        yield Probe(objective, mixed=True)


def is_large(model: nn.Module) -> bool:
    return weight_count(model) >= _LARGE_MODEL


def _slice_to_probe(objective: Objective) -> ModelSlice:
    """A loss of the user's own may read any block, and an evaluation keeps no activations."""
    placed = objective.placed
    if not objective.training or objective.label_rules.custom_loss:
        return FULL_MODEL
    own = ModelSlice.of(placed.model, _SLICE_DEPTH) if is_large(placed.model) else FULL_MODEL
    left_out = frozenset().union(*placed.mesh.pipeline.all_gather_object(own.left_out))
    return placed.mesh.world.broadcast_object(replace(own, left_out=left_out))


@contextmanager
def repeatable(model: nn.Module) -> Iterator[None]:
    """Turn dropout off, and afterwards restore it together with the modes, the buffers and the plain numbers."""
    packed = quantised_layers(model.modules())  # Their buffers are weights, which no pass changes.
    with ExitStack() as undo:
        for module in model.modules():
            # Rotary embeddings that grow with the widest batch so far keep that width in a plain attribute.
            numbers = {name: value for name, value in vars(module).items() if isinstance(value, int | torch.Tensor)}
            undo.callback(vars(module).update, numbers)
            rates = [name for name, value in vars(module).items() if _is_dropout_rate(module, name, value)]
            undo.enter_context(replaced(module, **dict.fromkeys(rates, 0.0)))
            # BigBird gives up its sparse attention for good when it meets a short example.
            if set_attention_type := getattr(module, "set_attention_type", None):
                undo.callback(set_attention_type, module.attention_type)
            for name, buffer in () if module in packed else module.named_buffers(recurse=False):
                undo.callback(_restore_buffer, module, name, buffer, buffer.clone())
        yield


def _is_dropout_rate(module: nn.Module, name: str, value: object) -> bool:
    return isinstance(value, float) and ("drop" in name or (name == "p" and "Dropout" in type(module).__name__))


def _restore_buffer(module: nn.Module, name: str, buffer: torch.Tensor, saved: torch.Tensor) -> None:
    buffer.detach().copy_(saved)
    setattr(module, name, buffer)


@contextmanager
def gradients_set_aside(weights: Iterable[torch.Tensor]) -> Iterator[None]:
    """Clear the gradients for a while. A probe may run in the middle of a step."""
    before = {weight: weight.grad for weight in weights}
    try:
        for weight in before:
            weight.grad = None
        yield
    finally:
        for weight, gradient in before.items():
            weight.grad = gradient


def relative(difference: float, size: float) -> float:
    """A difference as a share of a size. NaN counts as infinitely far."""
    if difference == 0:
        return 0.0
    return difference / size if size > 0 and math.isfinite(difference) else math.inf
