"""One optimizer step, whose gradient is that of all its examples as one batch. Both front ends run it."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import nn

from anychip.attributes import replaced
from anychip.batching.padding import Padding
from anychip.batching.prepared_loader import CurrentBatch, first_of_any_rank
from anychip.batching.steps import MicroBatch
from anychip.batching.tensors import Batch
from anychip.checks.objective import Objective
from anychip.checks.padding_check import choose_padding, shapes_agree
from anychip.checks.verification.verifier import Verifier
from anychip.contracts import DataParallelOptions
from anychip.layout.compiling import Compilation
from anychip.layout.optimizer_kinds import optimized_weights
from anychip.layout.running_statistics import RunningStatistics, running_buffers
from anychip.plan import Plan
from anychip.runtime.step.active_speedups import ActiveSpeedups
from anychip.runtime.step.findings import Findings
from anychip.runtime.step.mask_checks import checking_masks_on_the_host
from anychip.runtime.step.memory_limit import MemoryLimit
from anychip.runtime.step.phases import enter_phase
from anychip.runtime.step.pipelined_passes import PipelinedPasses
from anychip.runtime.step.skipped_steps import SkipWatch
from anychip.runtime.step.unweighted import UnweightedSum
from anychip.runtime.step.update import StepVerdict, Updater, weighted
from anychip.runtime.step.weighing import Weigher

#: Runs forward and backward on the module and a batch on the host, weighted by the `CurrentBatch`. Returns the loss.
RunMicroBatch = Callable[[nn.Module, Batch], torch.Tensor]


@dataclass(frozen=True, kw_only=True)
class StepOptions:
    #: The most examples that a rank's micro-batch is expected to have.
    micro_batch_size: int
    accumulates: bool
    #: About how many steps the run has.
    steps: float
    data_parallel: DataParallelOptions = DataParallelOptions()
    #: The keywords of `torch.compile`, or `None`.
    compile: Mapping[str, object] | None = None
    #: The front end scales each micro-batch's loss for the full step, so none is weighted or split.
    scales_itself: bool = False


class StepListener:
    """Hears what happens inside a step, as the Trainer's callbacks must."""

    def gradient_reader(self) -> str | None:
        """What of the user's code may read the averaged gradients."""
        return None

    def before_micro_batch(self, is_last: bool) -> None: ...

    def between_micro_batches(self) -> None: ...

    def before_update(self, micro_batches: Sequence[MicroBatch]) -> None: ...

    def after_update(self, verdict: StepVerdict) -> None: ...


@dataclass(kw_only=True)
class TrainingStep:
    objective: Objective
    findings: Findings
    limit: MemoryLimit
    speedups: ActiveSpeedups
    updater: Updater
    watch: SkipWatch
    verifier: Verifier
    current: CurrentBatch
    plan: Plan
    listener: StepListener
    #: What a forward pass calls, once the step is set up.
    module: nn.Module | None = None

    def __post_init__(self) -> None:
        self._placed = placed = self.objective.placed
        self._weigher = Weigher(self.objective, self.findings, self.plan)
        self._statistics = RunningStatistics(placed.model, *self.objective.other_models)
        self._model_weights = _by_id(placed.model.parameters())
        self._padding = Padding()
        self._compilation = Compilation(placed)
        self._accumulates = False
        pipeline = placed.pipeline
        self._pipelined = PipelinedPasses(pipeline, self.objective, self.current, self.plan) if pipeline else None

    def set_up(self, own: Sequence[MicroBatch], options: StepOptions, until: ExitStack) -> nn.Module | None:
        """Check the loss on the first step's micro-batches, then wrap the model. Waits for a step that has labels."""
        if options.scales_itself:
            self._weigher = UnweightedSum(self.objective, Findings(), self.plan)
            self.limit.forbid_splitting("the loss is scaled for micro-batches of this size")
        objective, placed, own = self.objective, self._placed, self._within_limit(own)
        if (first := first_of_any_rank(self._weigher.labelled(own), placed.mesh.data)) is None:
            return None
        self._accumulates = options.accumulates
        if self._pipelined:
            self._pipelined.set_up(first.batch, len(own))
        self._weigher.set_up(own)
        self._padding = choose_padding(objective, first.batch, options.micro_batch_size, self.plan)
        self.limit.find_obstacle(first.batch)
        self.verifier.verify(objective, self._padding.apply(first.batch).batch, self.plan)
        batches = max(placed.mesh.world.all_gather_object(len(own))) * options.steps
        self.findings.speedups = self.speedups.choose(first.batch, batches, self.findings.speedups, until)
        module = self._wrap(options.data_parallel)  # Last, since data parallel would take a probe for a step.
        self.module = self._compilation.compile(module, options.compile, sped_up=self.speedups.change_passes)
        return self.module

    def _wrap(self, options: DataParallelOptions) -> nn.Module:
        """Return the module to train, which averages during backward unless that would send more than ZeRO-1 needs."""
        placed, may_wrap = self._placed, not self.limit.retries  # A rank that redoes a pass must not average.
        if not self.updater.sliced_weights():
            return placed.for_training(options, during_backward=may_wrap)
        readers = placed.mesh.world.all_gather_object(self.listener.gradient_reader() or self.updater.gradient_reader)
        reader = next(filter(None, readers), None)
        if placed.wrapper_averages and not reader and not running_buffers(placed.model):
            may_wrap = False  # The wrapper that `Runtime.prepare` has made cannot be told not to average.
        module = placed.for_training(replace(options, averages=bool(reader)), during_backward=may_wrap)
        if reader:
            self.plan.record("gradient reduction", "all-reduce", f"{reader} may read the full gradients")
        elif may_wrap and placed.wrapper_averages:
            self.plan.record("gradient reduction", "all-reduce", "data parallel also keeps the model's buffers equal")
        else:
            self.plan.record("gradient reduction", "reduce-scatter", "each rank needs only its slices for zero_1")
        return module

    def run(
        self, own: Sequence[MicroBatch], run_micro_batch: RunMicroBatch, max_norm: float | None
    ) -> StepVerdict | None:
        """Take the step. The verdict holds its loss and gradient norm. A step without labels does nothing."""
        placed, module = self._placed, self.module
        if module is None or not (micro_batches := self._weigher.weigh(self._within_limit(own))):
            self.watch.add_unlabelled()
            return None
        weights = list((self._model_weights | _by_id(optimized_weights(self.objective.optimizer))).values())

        def undo() -> None:
            _clear_gradients(weights)
            self._statistics.restore()

        group, batches = placed.mesh.data, [each.batch for each in micro_batches]
        paddings = self._padding.shared(batches, group)
        self._statistics.remember()
        if placed.pipeline:
            enter_phase("pipeline")
        with (
            group.one_graph() if self._reduces_in_the_backward_graph(batches, paddings) else nullcontext(),
            checking_masks_on_the_host(),
        ):
            loss = self.limit.run(lambda: self._accumulate(module, micro_batches, paddings, run_micro_batch), undo)
            enter_phase("reduction and clipping")
            with group.one_graph():
                in_full = bool(placed.mesh.new_zero_1 and self.listener.gradient_reader())
                norm = self.updater.finish_gradients(weights, max_norm, in_full=in_full)
                group.all_reduce(loss)
        verdict = self.updater.judge(loss, norm)
        enter_phase("optimizer")
        self.listener.before_update(micro_batches)
        self.updater.apply(verdict, [self._statistics])
        self.listener.after_update(verdict)
        _clear_gradients(weights)
        placed.backend.end_step()
        if placed.backend.capabilities.real_results:
            self.watch.add(verdict)
        return verdict

    def _within_limit(self, own: Sequence[MicroBatch]) -> list[MicroBatch]:
        if (parts := self._placed.mesh.pipeline_micro_batches) != 1:
            own = [part for each in own for part in each.split(math.ceil(each.size / parts) if parts > 0 else 1)]
        return [part for each in own for part in each.split(self.limit.size)]

    def _reduces_in_the_backward_graph(self, batches: list[Batch], paddings: list[Padding]) -> bool:
        """Whether a lazy device saves a graph so. Only a sharded model needs its passes to be alike on all ranks."""
        placed = self._placed
        return (
            placed.backend.capabilities.lazy and placed.mesh.shards_models and shapes_agree(placed, batches, paddings)
        )

    def _accumulate(
        self, module: nn.Module, own: list[MicroBatch], paddings: list[Padding], run_micro_batch: RunMicroBatch
    ) -> torch.Tensor:
        """Add up the gradients of this rank's micro-batches. Returns its part of the step's loss."""
        if self._pipelined:
            padded = [replace(e, batch=padding.apply(e.batch).batch) for e, padding in zip(own, paddings, strict=True)]
            with self._compilation.applied(), self.objective.sparing_outputs():
                return self._pipelined.accumulate(padded, partial(self._announce, len(own)))
        placed, limit, backend = self._placed, self.limit, self._placed.backend
        total, ranks = torch.zeros((), device=backend.device), placed.mesh.data.size
        pairs = zip(own, paddings, strict=True)
        passes = [(part, padding) for each, padding in pairs for part in self._weigher.split(each, limit.size)]
        for number, (micro_batch, padding) in enumerate(passes, start=1):
            limit.in_hand, weight, is_last = micro_batch, micro_batch.weight, number == len(passes)
            enter_phase("forward")
            self.listener.before_micro_batch(is_last)
            batch = padding.at_most(limit.size).apply(micro_batch.batch).batch
            with (
                nullcontext() if is_last else placed.no_sync(),
                replaced(self.current, weight=weight * ranks, is_filler=not weight, is_stale=False),
                self.speedups.applied(batch),
                self._compilation.applied(),
                self.objective.sparing_outputs(),
            ):
                loss = run_micro_batch(module, batch)
            # A filler adds 0, so that a lazy device runs the same graph for it.
            total += weighted(loss.detach().float().mean(), weight, backend)
            # Otherwise a lazy device compiles each combination of shapes, or runs out of memory only later.
            if self._accumulates or limit.retries or limit.size:
                backend.end_step()
            if not is_last:
                self.listener.between_micro_batches()
        return total

    def _announce(self, count: int, number: int) -> None:
        if number > 1:
            self.listener.between_micro_batches()
        self.listener.before_micro_batch(number == count)


def _by_id(weights: Iterable[torch.Tensor]) -> dict[int, torch.Tensor]:
    """Index weights by `id`, to drop repeats. A set would be slower, since a tensor's hash is computed in Python."""
    return {id(weight): weight for weight in weights}


def _clear_gradients(weights: list[torch.Tensor]) -> None:
    for weight in weights:
        weight.grad = None
