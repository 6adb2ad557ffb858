"""Finds a loss that the host can compute, and as much of the batch as it has memory and time for."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch

from anychip.batching import leaves, map_tensors, row_count
from anychip.checks.verification.passes import Passes, PassFailed, Subject
from anychip.checks.verification.twin import Twin, whole_structure

_PROBE_ROWS = 2  # BatchNorm needs more than one.
#: Below this the gradients are what is left of a cancellation, which no two devices agree on.
_SMALLEST_LOSS = 1e-3
_CGROUP = Path("/sys/fs/cgroup")
_CGROUP_FILES = {"memory.max": "memory.stat", "memory/memory.limit_in_bytes": "memory/memory.stat"}


class CannotCompare(Exception):
    """Raised in every process, with the reason."""


def free_host_memory() -> int:
    """In bytes, within a container's limit too."""
    free = [psutil.virtual_memory().available]
    for limit, statistics in _CGROUP_FILES.items():
        with suppress(OSError, ValueError, KeyError):
            held = dict(line.split() for line in (_CGROUP / statistics).read_text().splitlines())
            free.append(int((_CGROUP / limit).read_text()) - int(held.get("anon") or held["total_rss"]))
    return min(free)


def first_rows(batch: Any, count: int) -> Any:
    rows = row_count(batch)
    cut = map_tensors(lambda tensor: tensor[:count] if tensor.ndim and len(tensor) == rows else tensor, batch)
    if isinstance(cut, dict):
        cut.update({name: v[:count] for name, v in cut.items() if isinstance(v, list) and len(v) == rows})
    return cut


@dataclass
class _Probe:
    """What a pass on a few rows showed."""

    saved_bytes: int = 0
    seconds: float = 0.0
    drew_noise: bool = False

    @contextmanager
    def watching(self, twin: Twin) -> Iterator[None]:
        seen = {weight.untyped_storage().data_ptr() for weight in twin.weights.values()}

        def count(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.is_sparse and (storage := tensor.untyped_storage()).data_ptr() not in seen:
                seen.add(storage.data_ptr())
                self.saved_bytes += storage.nbytes()
            return tensor.detach()

        generator, started = torch.get_rng_state(), time.perf_counter()
        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            yield
        self.seconds = time.perf_counter() - started
        self.drew_noise = not torch.equal(generator, torch.get_rng_state())


@contextmanager
def _other_noise() -> Iterator[None]:
    torch.default_generator.manual_seed(torch.initial_seed() ^ 1)
    yield


def prepare(subject: Subject) -> tuple[Passes, list[str]]:
    """The passes to compare, and a note for each way in which they fall short of the real step."""
    if subject.batch is None:
        raise CannotCompare("the loop did not call the model itself, so its inputs are not known")
    structure = whole_structure(subject.model, subject.sharding)
    if structure is None:
        raise CannotCompare("no unsharded copy of the model could be made")
    # Half of what is free, for the weights, two sets of gradients, and then the activations.
    weights = sum(weight.numel() * (12 if weight.requires_grad else 4) for weight in structure.parameters())
    room = min(subject.world.all_gather_object(free_host_memory() // 2 // subject.neighbours))
    if weights > room:
        raise CannotCompare(f"it needs {weights / 2**30:.1f} GiB of host memory, and {room / 2**30:.1f} can be spared")
    rows = row_count(subject.batch)
    affordable = _rows_at_full_speed(subject, sum(weight.numel() for weight in structure.parameters()))
    if affordable < min(rows, _PROBE_ROWS):
        raise CannotCompare(f"the CPU would take over {subject.seconds:.0f} s; verify=True lifts that limit")

    # Some batches cannot be cut, and the first rows of others have no labels.
    sizes = sorted({min(rows, _PROBE_ROWS), *([rows] if affordable >= rows else [])})
    passes, probe, notes = _find_loss(subject, Twin(structure, subject.model, subject.sharding), sizes)
    probed = row_count(passes.batch)
    limits = {"host memory": probed * (room - weights) / max(2 * probe.saved_bytes, 1)}
    if subject.seconds is not None:
        limits["time; verify=True lifts that limit"] = probed * subject.seconds / probe.seconds
    most, limit = min(subject.world.all_gather_object(min((most, name) for name, most in limits.items())))
    if (kept := int(min(rows, max(most, probed)))) < rows:
        notes.append(f"cut down for lack of {limit}")
    return passes.with_batch(first_rows(subject.batch, kept)), notes


def _rows_at_full_speed(subject: Subject, parameters: int) -> float:
    """How many rows the time would allow at best, judged before anything is copied."""
    if subject.seconds is None:
        return math.inf
    square, timings = torch.ones(384, 384), []
    for _ in range(3):
        started = time.perf_counter()
        square @ square
        timings.append(time.perf_counter() - started)
    operations = subject.seconds * 2 * 384**3 / min(timings)
    ids = [leaf for leaf in leaves(subject.batch) if isinstance(leaf, torch.Tensor) and not leaf.is_floating_point()]
    tokens = max((each.shape[1] for each in ids if each.ndim == 2), default=1)
    return min(subject.world.all_gather_object(operations / max(6 * parameters * tokens, 1)))


def _find_loss(subject: Subject, twin: Twin, sizes: list[int]) -> tuple[Passes, _Probe, list[str]]:
    problems = []
    for name, loss in subject.losses.items():
        for rows in sizes:
            try:
                passes, probe = _without_noise(Passes(subject, twin, first_rows(subject.batch, rows), loss))
            except PassFailed as problem:
                problems.append(str(problem))
                continue
            notes = [] if passes.training else ["in evaluation mode, since training draws noise"]
            return passes, probe, notes + ([f"with {name}"] if name != "the loss" else [])
    raise CannotCompare(f"the model could not be run on the CPU ({problems[0]})")


def _without_noise(passes: Passes) -> tuple[Passes, _Probe]:
    agree = passes.subject.world.all_gather_object
    for training in (True, False):
        passes, probe = replace(passes, training=training), _Probe()
        loss, gradients = passes.on_host(partial(probe.watching, passes.twin))
        usable = bool(gradients) and all(gradient.isfinite().all() for gradient in gradients.values())
        del gradients
        if not all(agree(usable and _SMALLEST_LOSS <= abs(loss) < math.inf)):
            raise PassFailed(f"its loss is {loss:.3g}, with no gradients to compare")
        if not any(agree(probe.drew_noise)) or all(agree(passes.on_host(_other_noise)[0] == loss)):
            return passes, probe
    raise PassFailed("it draws random numbers even in evaluation mode")
