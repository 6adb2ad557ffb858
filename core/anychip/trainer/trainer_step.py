"""Runs a Trainer's `training_step` and callbacks inside the engine's step."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

import torch
import transformers
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from anychip.arguments.settings import LoopSettings
from anychip.attributes import replaced
from anychip.batching.prepared_loader import first_of_any_rank
from anychip.batching.step_layout import StepLayout
from anychip.batching.steps import MicroBatch, Step
from anychip.batching.tensors import Batch, tensors_in
from anychip.checks.pipeline_check import cannot_be_pipelined
from anychip.errors import AnychipError, warn
from anychip.layout.optimizer_kinds import optimized_weights
from anychip.layout.placed_optimizer import PlacedOptimizer
from anychip.runtime.step.findings import Findings
from anychip.runtime.step.skipped_steps import SkipWatch
from anychip.runtime.step.training_step import StepListener, StepOptions
from anychip.runtime.step.update import StepVerdict
from anychip.trainer.binding import ArgumentBinding
from anychip.trainer.compat.base_trainer import BaseTrainer, acts_after, listener_to, notify, overrides
from anychip.trainer.compat.private_calls import ItemCount, PrivateCalls
from anychip.trainer.idle_requests import LeftOutWeights
from anychip.trainer.modes import set_optimizer_mode
from anychip.trainer.stock_scaling import items_in_step, require_stock_steps, scaling_as_stock, why_scaled_as_stock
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
        self._objective, self._scales_as_stock, self._ends_epoch = objective, False, False
        self._engine, self._current = binding.engine, binding.engine.current
        self._step = binding.engine.training_step(
            replace(objective, compile_options=self._settings.compile),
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
        self._has_own_step = overrides(self._trainer, "training_step")
        if self._has_own_step and self._placed.pipeline:
            raise cannot_be_pipelined(f"{type(self._trainer).__name__} has its own training_step")
        self._acts_after_backward = acts_after(self._trainer, "training_step")
        #: Whether the latest step ran out of memory and was redone.
        self.was_split = False
        #: The rate that the latest step used.
        self.learning_rate = 0.0

    @property
    def is_set_up(self) -> bool:
        return self._step.module is not None

    def set_up(self, first: Step, layout: StepLayout, until: ExitStack) -> None:
        """Check the loss on the first step that has labels, and wrap the model until the run ends."""
        trainer, placed, accumulation = self._trainer, self._placed, self._settings.accumulation
        trainer.current_gradient_accumulation_steps = accumulation
        batch = first_of_any_rank([each.batch for each in first.micro_batches], placed.mesh.data)
        if reason := why_scaled_as_stock(self._objective, batch, may_probe=self._step.findings.weighting is None):
            if placed.pipeline:
                raise cannot_be_pipelined(reason)
            require_stock_steps(layout, accumulation, reason)
            self._step.plan.record("loss", "scaled as by the stock Trainer", reason)
        self._scales_as_stock = reason is not None
        options = StepOptions(
            micro_batch_size=min(layout.micro_batch_size, layout.examples_per_rank),
            accumulates=layout.accumulation > 1,
            steps=trainer.state.max_steps,
            data_parallel=self._settings.data_parallel,
            compile=self._settings.compile,
            scales_itself=self._scales_as_stock,
        )
        if (module := self._step.set_up(first.micro_batches, options, until)) is not None:
            until.callback(placed.stop_training)
            until.enter_context(placed.precision.autocast_forward(placed.model, module))
            trainer.model_wrapped = module
            until.callback(setattr, trainer, "model_wrapped", trainer.model)

    def run(self, step: Step, ends_epoch: bool) -> StepVerdict | None:
        limit, self._ends_epoch = self._step.limit, ends_epoch
        size_before = limit.size
        if self._trainer.optimizer is not self._optimizer.optimizer:
            self._follow_the_optimizer()
        self._keep_the_accumulation()
        self._optimizer.finish_loading()
        set_optimizer_mode(self._optimizer.optimizer, training=True)
        if self._scales_as_stock:
            verdict = self._run_as_stock(step)
        else:
            verdict = self._step.run(step.micro_batches, self._run_weighted, self._trainer.args.max_grad_norm)
        if verdict is None:
            self._advance_schedule(True)
        self.was_split = limit.size != size_before
        return verdict

    def _keep_the_accumulation(self) -> None:
        """Undo a callback's change, by which a subclass would go on to divide."""
        args, kept = self._trainer.args, self._settings.accumulation
        if args.gradient_accumulation_steps != kept:
            warn(
                f"gradient_accumulation_steps was changed during training, and is put back to {kept}, since a run "
                "keeps the size of its steps. For another size, call train() again."
            )
            args.gradient_accumulation_steps = kept

    def _follow_the_optimizer(self) -> None:
        """Take up the optimizer that a callback has put in the place of ours."""
        self._optimizer = optimizer = self._engine.placed_optimizer(self._trainer.optimizer, self._placed)
        self._left_out = LeftOutWeights(self._placed.model, optimizer.optimizer)
        self._step.objective.optimizer, self._step.updater = optimizer.optimizer, self._engine.updater(optimizer)

    def finish(self) -> None:
        """Look at the weights once more, since no later step shows what the last update did."""
        self._optimizer.spoilt.stop_if_any()
        self._optimizer.rounding.finish()

    def _run_as_stock(self, step: Step) -> StepVerdict | None:
        """Give `training_step` the counts of the full step, and leave all scaling to it."""
        trainer, group, device = self._trainer, self._placed.mesh.data, self._placed.backend.device
        trainer.current_gradient_accumulation_steps = max(group.all_gather_object(len(step.micro_batches)))
        with scaling_as_stock(trainer):
            items = items_in_step(trainer, step, group, device)

        def run_micro_batch(module: nn.Module, batch: Batch) -> torch.Tensor:
            with scaling_as_stock(trainer):
                return self._training_step(module, batch, items, needs_weight=self._current.is_filler)

        return self._step.run(step.micro_batches, run_micro_batch, trainer.args.max_grad_norm)

    def _run_weighted(self, module: nn.Module, batch: Batch) -> torch.Tensor:
        trainer, placed, weight = self._trainer, self._placed, self._current.weight
        # training_step divides by the accumulation, here and in most subclasses; the factor takes that back.
        trainer.current_gradient_accumulation_steps = self._settings.accumulation
        factor = self._settings.accumulation if self._step_divides_loss() else 1
        items = PrivateCalls(trainer).items_in([batch], placed.backend.device)
        with replaced(self._current, weight=weight * factor):
            loss = self._training_step(module, batch, items, needs_weight=weight != placed.mesh.data.size)
        return loss if factor == 1 else loss.float() * factor

    def _training_step(self, module: nn.Module, batch: Batch, items: ItemCount, needs_weight: bool) -> torch.Tensor:
        trainer, calls = self._trainer, self._trainer.accelerator.backward_calls
        before = self._gradient_versions()
        loss = trainer.training_step(module, batch, items)
        if calls != trainer.accelerator.backward_calls:
            return loss
        if before is not None and before == self._gradient_versions():  # It has skipped the batch.
            self._placed.expect_no_averaging()
        elif needs_weight or self._placed.precision.loss_scale:
            raise AnychipError(
                "training_step did not call self.accelerator.backward(loss), which weights and scales the "
                "loss. Call that in place of loss.backward()."
            )
        return loss

    def _gradient_versions(self) -> list[int | None] | None:
        """What changes with any backward pass, where a subclass may have run one of its own."""
        if not self._has_own_step:
            return None
        gradients = (weight.grad for weight in optimized_weights(self._optimizer.optimizer))
        return [None if each is None else self._placed.sharding.local(each)._version for each in gradients]

    def _step_divides_loss(self) -> bool:
        trainer = self._trainer
        if hasattr(transformers.Trainer, "loss_is_scaled_for_ga") and trainer.loss_is_scaled_for_ga is not None:
            return not trainer.loss_is_scaled_for_ga
        return trainer.compute_loss_func is None

    def gradient_reader(self) -> str | None:
        if self._acts_after_backward:
            return "the Trainer's own training_step"
        return listener_to(self._trainer, "on_pre_optimizer_step") or listener_to(self._trainer, "on_optimizer_step")

    def before_micro_batch(self, is_last: bool) -> None:
        self._trainer.accelerator.sync_gradients = is_last
        self._trainer.accelerator.end_of_dataloader = is_last and self._ends_epoch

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
        # Before the gradients are cleared, since Adafactor's schedule reads them.
        self._advance_schedule(verdict.goes_ahead)

    def _advance_schedule(self, goes_ahead: bool) -> None:
        self.learning_rate = PrivateCalls(self._trainer).learning_rate()
        if goes_ahead:
            advance_schedule(self._trainer)

    def _operations_in(self, batch: Batch) -> float:
        """Kept for each shape, since transformers counts the model's parameters every time."""
        shapes = tuple(tensor.shape for tensor in tensors_in(batch))
        if shapes not in self._operations or self._counts_its_own_operations:
            self._operations[shapes] = float(self._trainer.floating_point_ops(batch))
        return self._operations[shapes]


def advance_schedule(trainer: BaseTrainer) -> None:
    scheduler = trainer.lr_scheduler
    # These follow a metric, and move at evaluations.
    if not isinstance(scheduler, ReduceLROnPlateau) and type(scheduler).__name__ != "GreedyLR":
        scheduler.step()
