"""Runs `Runtime.train_step` on the engine's step."""

import math
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import nn

from anychip.batching.steps import MicroBatch
from anychip.batching.tensors import Batch, to_device
from anychip.checks.objective import label_rules_for
from anychip.errors import SettingError
from anychip.layout.placed_optimizer import PlacedOptimizer
from anychip.runtime.engine import Engine
from anychip.runtime.loop_model import LoopModel
from anychip.runtime.loop_objective import LoopObjective, LossFunction, as_micro_batch, guess_label_names
from anychip.runtime.step.findings import Findings
from anychip.runtime.step.memory_limit import explaining_out_of_memory
from anychip.runtime.step.skipped_steps import SkipCounts, SkipWatch
from anychip.runtime.step.training_step import StepOptions
from anychip.runtime.step.update import StepVerdict


class StepResult(NamedTuple):
    """The loss of the full step, and its gradients' norm before clipping. They are not finite if it was skipped."""

    loss: torch.Tensor
    grad_norm: torch.Tensor


class LoopStep:
    """The step of one model, optimizer and loss function. It is set up on its first batch."""

    def __init__(
        self,
        engine: Engine,
        model: LoopModel,
        optimizer: PlacedOptimizer,
        other_models: Sequence[nn.Module],
        *,
        has_own_loss: bool,
        retries: bool,
        max_nonfinite_steps: int,
    ) -> None:
        self._engine, self._model, self._most_failures = engine, model, max_nonfinite_steps
        self._optimizer = optimizer.optimizer
        self._objective = LoopObjective(
            placed=model.placed,
            optimizer=optimizer.optimizer,
            label_rules=label_rules_for(model.placed.model, custom_loss=has_own_loss),
            collate=engine.current.collate,
            loss_only=not has_own_loss,
            other_models=other_models,
        )
        self._step = engine.training_step(
            self._objective,
            optimizer,
            Findings(rows_that_fit=model.examples_that_fit),
            SkipWatch(SkipCounts(), max_nonfinite_steps, engine.precision.loss_scale),
            engine.plan,
            retries=retries,
            advice="Lower micro_batch_size, for the same result.",
        )
        # A loop has no end that we would see, so the speed-ups' process-wide settings last as long as this object.
        self._until_collected = ExitStack()
        weakref.finalize(self, self._until_collected.close)

    def run(
        self, batch: Batch, function: LossFunction | None, micro_batch_size: int | None, max_norm: float | None
    ) -> StepVerdict | None:
        step, objective, current = self._step, self._objective, self._engine.current
        if function is None and not isinstance(batch, Mapping):
            raise SettingError("The model's own loss needs a dictionary as its batch. Give one, or a loss function.")
        full = as_micro_batch(batch, current)
        if micro_batch_size is not None and full.size > micro_batch_size and not full.can_split:
            raise SettingError(
                f"The batch cannot be split, since not all its tensors have one row for each of its {full.size} "
                "examples. Pair or pack the examples inside the loss function, or leave out micro_batch_size."
            )
        own = [] if current.is_filler or not full.size else full.split(micro_batch_size)
        objective.function, objective.given = function, batch
        # Passes from before the step, such as another model's step or an evaluation, must not count towards it.
        objective.placed.take_averaged()
        self._optimizer.zero_grad()
        with explaining_out_of_memory(objective.placed.backend), self._model.in_the_engine():
            if step.module is None:
                self._set_up(full, own, accumulates=micro_batch_size is not None)
            verdict = step.run(own, self._run_micro_batch, max_norm)
        objective.given = None
        if len(step.watch.unread) >= self._most_failures:  # A loop has no logs at which a lazy device would be read.
            step.watch.catch_up()
        return verdict

    def _set_up(self, full: MicroBatch, own: list[MicroBatch], accumulates: bool) -> None:
        world = self._engine.mesh.world
        self._objective.label_names = world.broadcast_object(guess_label_names(full.batch))
        size = max(world.all_gather_object(own[0].size if own else 0))
        options = StepOptions(micro_batch_size=size, accumulates=accumulates, steps=math.inf)
        self._step.set_up(own, options, self._until_collected)

    def _run_micro_batch(self, module: nn.Module, batch: Batch) -> torch.Tensor:
        engine = self._engine
        with engine.precision.autocast():
            loss = self._objective.loss(module, to_device(batch, engine.backend), engine.backend.device)
        engine.backward(loss, engine.current.weight)
        return loss
