"""Finds a loss that the host can compute, and as much of the batch as it has memory and time for."""

import math
import time
import timeit
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import psutil
import torch

from anychip.batching.tensors import Batch, example_count, map_tensors, tensors_in
from anychip.checks.objective import Loss, Objective
from anychip.checks.probe import PassFailed, Probe
from anychip.checks.verification.dequantising import quantised_layers
from anychip.checks.verification.host_weights import HostWeights
from anychip.checks.verification.paired_passes import PairedPasses
from anychip.layout.placing import reference_model

#: The name of the loss that the run itself uses.
REAL_LOSS = "the loss"
_FEWEST_EXAMPLES = 2  # BatchNorm needs more than one.
#: Below this the gradients are what is left of a cancellation, which no two devices agree on.
_SMALLEST_LOSS = 1e-3
_CGROUP = Path("/sys/fs/cgroup")
_CGROUP_FILES = {"memory.max": "memory.stat", "memory/memory.limit_in_bytes": "memory/memory.stat"}


class CannotCompare(Exception):
    """Raised on every rank, with the reason."""


def free_host_memory() -> int:
    """The free bytes, within a container's limit too."""
    free = [psutil.virtual_memory().available]
    for limit, statistics in _CGROUP_FILES.items():
        with suppress(OSError, ValueError, KeyError):
            held = dict(line.split() for line in (_CGROUP / statistics).read_text().splitlines())
            free.append(int((_CGROUP / limit).read_text()) - int(held.get("anon") or held["total_rss"]))
    return min(free)


def first_examples(batch: Batch, count: int) -> Batch:
    size = example_count(batch)
    first = map_tensors(lambda tensor: tensor[:count] if tensor.ndim and len(tensor) == size else tensor, batch)
    if isinstance(first, dict):
        first.update({name: v[:count] for name, v in first.items() if isinstance(v, list) and len(v) == size})
    return first


class _PassCost:
    """Measures the time of a pass on the host, and the activations that it keeps for backward."""

    def __init__(self, weights: HostWeights) -> None:
        self._seen = {
            weight.untyped_storage().data_ptr() for weight in (*weights.by_name.values(), *weights.dequantised.values())
        }
        self.saved_bytes = 0
        self.seconds = 0.0

    def _count(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_sparse and (storage := tensor.untyped_storage()).data_ptr() not in self._seen:
            self._seen.add(storage.data_ptr())
            self.saved_bytes += storage.nbytes()
        return tensor.detach()

    @contextmanager
    def measuring(self) -> Iterator[None]:
        started = time.perf_counter()
        with torch.autograd.graph.saved_tensors_hooks(self._count, lambda tensor: tensor):
            yield
        self.seconds = time.perf_counter() - started


@contextmanager
def _other_noise() -> Iterator[None]:
    torch.default_generator.manual_seed(torch.initial_seed() ^ 1)
    yield


def prepare(
    objective: Objective, batch: Batch, losses: Mapping[str, Loss], seconds: float | None
) -> tuple[PairedPasses, list[str]]:
    """The passes to compare, and a note for each way in which they fall short of the real step."""
    placed, mesh = objective.placed, objective.placed.mesh
    if batch is None:
        raise CannotCompare("the loop did not call the model itself, so its inputs are not known")
    if (unsharded := reference_model(placed.model)) is None:
        raise CannotCompare("there is no copy of the model from before it was sharded or converted")
    # Half of what is free, for the weights, two sets of gradients, and then the activations.
    needed = sum(weight.numel() * (12 if weight.requires_grad else 4) for weight in unsharded.parameters())
    needed += sum(4 * inputs * outputs for inputs, outputs in quantised_layers(unsharded).values())
    room = min(mesh.world.all_gather_object(free_host_memory() // 2 // mesh.processes.local_size))
    if needed > room:
        raise CannotCompare(f"it needs {needed / 2**30:.1f} GiB of host memory, and {room / 2**30:.1f} can be spared")
    size, parameters = example_count(batch), sum(weight.numel() for weight in unsharded.parameters())
    affordable = math.inf if seconds is None else _examples_at_full_speed(batch, parameters, seconds)
    if (affordable := min(mesh.world.all_gather_object(affordable))) < min(size, _FEWEST_EXAMPLES):
        raise CannotCompare(f"the CPU would take over {seconds:.0f} s; verify=True lifts that limit")

    # Some batches cannot be split, and the first examples of others have no labels.
    sizes = sorted({min(size, _FEWEST_EXAMPLES), *([size] if affordable >= size else [])})
    batches = [first_examples(batch, count) for count in sizes]
    passes, cost, notes = _find_loss(objective, HostWeights(unsharded, placed), losses, batches)
    probed = example_count(passes.batch)
    limits = {"host memory": probed * (room - needed) / max(2 * cost.saved_bytes, 1)}
    if seconds is not None:
        limits["time; verify=True lifts that limit"] = probed * seconds / cost.seconds
    most, limit = min(mesh.world.all_gather_object(min((most, name) for name, most in limits.items())))
    if (kept := int(min(size, max(most, probed)))) < size:
        notes.append(f"cut down for lack of {limit}")
    return replace(passes, batch=first_examples(batch, kept)), notes


def _examples_at_full_speed(batch: Batch, parameters: int, seconds: float) -> float:
    """Estimate how many examples the time would allow at best, before anything is copied."""
    square = torch.ones(384, 384)
    operations = seconds * 2 * 384**3 / min(timeit.repeat(lambda: square @ square, number=1, repeat=3))
    tokens = max(
        (ids.shape[1] for ids in tensors_in(batch) if ids.ndim == 2 and not ids.is_floating_point()), default=1
    )
    return operations / max(6 * parameters * tokens, 1)


def _find_loss(
    objective: Objective, weights: HostWeights, losses: Mapping[str, Loss], batches: list[Batch]
) -> tuple[PairedPasses, _PassCost, list[str]]:
    problems = []
    for name, loss in losses.items():
        for batch in batches:
            passes = PairedPasses(Probe(objective), Probe(objective, weights.model), weights, batch, loss)
            try:
                cost = _silence_noise(passes)
            except PassFailed as problem:
                problems.append(str(problem))
                continue
            notes = ["in evaluation mode, since training draws noise"] if passes.host.in_evaluation_mode else []
            return passes, cost, notes + ([f"with {name}"] if name != REAL_LOSS else [])
    raise CannotCompare(f"the model could not be run on the CPU ({problems[0]})")


def _silence_noise(passes: PairedPasses) -> _PassCost:
    """Switch to evaluation mode if training draws noise, which two devices would draw differently."""
    host, everyone = passes.host, passes.host.world.all_gather_object
    for in_evaluation_mode in (False, True):
        host.in_evaluation_mode = passes.device.in_evaluation_mode = in_evaluation_mode
        cost = _PassCost(passes.weights)
        loss, gradients = passes.on_host(cost.measuring)
        usable = bool(gradients) and all(gradient.isfinite().all() for gradient in gradients.values())
        del gradients
        if not all(everyone(usable and _SMALLEST_LOSS <= abs(loss) < math.inf)):
            raise PassFailed(f"its loss is {loss:.3g}, with no gradients to compare")
        if not any(everyone(host.drew_noise)) or all(everyone(passes.on_host(_other_noise)[0] == loss)):
            return cost
    raise PassFailed("it draws random numbers even in evaluation mode")
