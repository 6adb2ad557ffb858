"""Runs a Trainer's `training_step` and callbacks inside the engine's step."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

import torch
import transformers
from torch import nn

from anychip.arguments.settings import LoopSettings
from anychip.attributes import replaced
from anychip.batching.step_layout import StepLayout
from anychip.batching.steps import MicroBatch, Step
from anychip.batching.tensors import Batch, tensors_in
from anychip.errors import AnychipError
from anychip.layout.placed_optimizer import PlacedOptimizer
from anychip.runtime.step.findings import Findings
from anychip.runtime.step.skipped_steps import SkipWatch
from anychip.runtime.step.training_step import StepListener, StepOptions
from anychip.runtime.step.update import StepVerdict
from anychip.trainer.binding import ArgumentBinding
from anychip.trainer.compat.base_trainer import notify, overrides
from anychip.trainer.compat.private_calls import PrivateCalls
from anychip.trainer.idle_requests import LeftOutWeights
from anychip.trainer.modes import set_optimizer_mode
from anychip.trainer.trainer_objective import TrainerObjective


class TrainerStep(StepListener):
    def __init__(
        self,
        objective: TrainerObjective,
        binding: ArgumentBinding,
        optimizer: PlacedOptimizer,
        findings: Findings,
        watch: SkipWatch,
    ) -> None:
        self._trainer, self._placed = objective.trainer, objective.placed
        self._settings: LoopSettings = binding.settings()
        self._current = binding.engine.current
        self._step = binding.engine.training_step(
            replace(objective, speedup_obstacle="the model is compiled" if self._settings.compile else None),
            optimizer,
            findings,
            watch,
            binding.plan,
            retries=self._settings.auto_find_batch_size,
            advice="Lower per_device_train_batch_size and raise gradient_accumulation_steps, for the same result.",
            listener=self,
        )
        self._optimizer, self._left_out = optimizer, LeftOutWeights(self._placed.model, optimizer.optimizer)
        self._operations: dict[object, float] = {}
        self._counts_its_own_operations = overrides(self._trainer, "floating_point_ops")
        #: Whether the latest step ran out of memory and was redone.
        self.was_split = False

    @property
    def is_set_up(self) -> bool:
        return self._step.module is not None

    def set_up(self, first: Step, layout: StepLayout, until: ExitStack) -> None:
        """Check the loss on the first step that has labels, and wrap the model until the run ends."""
        trainer, placed = self._trainer, self._placed
        options = StepOptions(
            micro_batch_size=min(layout.micro_batch_size, layout.examples_per_rank),
            accumulates=layout.accumulation > 1,
            steps=trainer.state.max_steps,
            data_parallel=self._settings.data_parallel,
            compile=self._settings.compile,
        )
        if (module := self._step.set_up(first.micro_batches, options, until)) is not None:
            until.callback(placed.stop_training)
            until.enter_context(placed.precision.autocast_forward(module))
            trainer.model_wrapped = module
            until.callback(setattr, trainer, "model_wrapped", trainer.model)

    def run(self, step: Step) -> StepVerdict | None:
        limit = self._step.limit
        size_before = limit.size
        self._optimizer.finish_loading()
        set_optimizer_mode(self._optimizer.optimizer, training=True)
        verdict = self._step.run(step.micro_batches, self._run_micro_batch, self._settings.max_grad_norm)
        self.was_split = limit.size != size_before
        return verdict

    def _run_micro_batch(self, module: nn.Module, batch: Batch) -> torch.Tensor:
        trainer, placed, weight = self._trainer, self._placed, self._current.weight
        # training_step divides by the accumulation, here and in most subclasses; the factor takes that back.
        trainer.current_gradient_accumulation_steps = self._settings.accumulation
        factor = self._settings.accumulation if self._step_divides_loss() else 1
        calls, is_full_step = trainer.accelerator.backward_calls, weight == placed.mesh.data.size
        with replaced(self._current, weight=weight * factor):
            loss = trainer.training_step(module, batch, PrivateCalls(trainer).items_in(batch, placed.backend.device))
        if calls == trainer.accelerator.backward_calls and (placed.precision.loss_scale or not is_full_step):
            raise AnychipError(
                "training_step did not call self.accelerator.backward(loss), which weights and scales the "
                "loss. Call that in place of loss.backward()."
            )
        return loss if factor == 1 else loss.float() * factor

    def _step_divides_loss(self) -> bool:
        trainer = self._trainer
        if hasattr(transformers.Trainer, "loss_is_scaled_for_ga") and trainer.loss_is_scaled_for_ga is not None:
            return not trainer.loss_is_scaled_for_ga
        return trainer.compute_loss_func is None

    def before_micro_batch(self, is_last: bool) -> None:
        self._trainer.accelerator.sync_gradients = is_last

    def between_micro_batches(self) -> None:
        notify(self._trainer, "on_substep_end")

    def before_update(self, micro_batches: Sequence[MicroBatch]) -> None:
        self._trainer.current_flos += sum(self._operations_in(each.batch) for each in micro_batches if each.weight)
        self._trainer.accelerator.gradients_are_final = True
        self._left_out.warn_of_gradients()
        notify(self._trainer, "on_pre_optimizer_step")

    def after_update(self, verdict: StepVerdict) -> None:
        self._trainer.accelerator.optimizer_step_was_skipped = not verdict.goes_ahead
        notify(self._trainer, "on_optimizer_step")

    def _operations_in(self, batch: Batch) -> float:
        """Kept for each shape, since transformers counts the model's parameters every time."""
        shapes = tuple(tensor.shape for tensor in tensors_in(batch))
        if shapes not in self._operations or self._counts_its_own_operations:
            self._operations[shapes] = float(self._trainer.floating_point_ops(batch))
        return self._operations[shapes]
