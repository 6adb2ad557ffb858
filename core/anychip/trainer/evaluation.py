"""The evaluation loop: every example once and in order, with a loss that no batch size changes."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain

import torch
from transformers.trainer_pt_utils import nested_numpify
from transformers.trainer_utils import EvalLoopOutput, EvalPrediction, denumpify_detensorize

from anychip.arguments.choices import refuse
from anychip.attributes import replaced
from anychip.batching.gathering import all_gather_nested
from anychip.batching.padding import Padding
from anychip.batching.prepared_loader import PreparedLoader, own_or_filler
from anychip.batching.steps import MicroBatch, Step, StepSource
from anychip.batching.tensors import Batch, map_tensors, to_host
from anychip.checks.candidates import CountsByUnit
from anychip.checks.padding_check import choose_padding, shapes_agree
from anychip.checks.weighting import Weighting, unlabelled
from anychip.checks.weighting_check import find_weighting
from anychip.runtime.step.active_speedups import ActiveSpeedups
from anychip.runtime.step.mask_checks import checking_masks_on_the_host
from anychip.runtime.step.memory_limit import MemoryLimit
from anychip.runtime.step.signals import StopSignals
from anychip.trainer.binding import ArgumentBinding
from anychip.trainer.compat.base_trainer import notify, overrides
from anychip.trainer.compat.private_calls import Metrics
from anychip.trainer.data_checks import empty
from anychip.trainer.idle_requests import check_evaluation
from anychip.trainer.joining import KeptOutputs, OutputJoiner, Outputs
from anychip.trainer.modes import set_optimizer_mode
from anychip.trainer.placement import ModelPlacement
from anychip.trainer.trainer_objective import TrainerObjective

_SAMPLED_BATCHES = 4


class EvaluationCutShort(Exception):
    """A long evaluation gives way to the checkpoint, and is run again on resuming."""


@dataclass(frozen=True)
class BatchLoss:
    value: float
    counts: CountsByUnit


def evaluation_objective(
    training: TrainerObjective, loss_only: bool, ignore_keys: list[str] | None
) -> TrainerObjective:
    return replace(
        training,
        training=False,
        prediction_loss_only=loss_only,
        ignore_keys=ignore_keys,
        loss_only=training.loss_only and loss_only,
        speedup_obstacle="prediction_step is overridden" if overrides(training.trainer, "prediction_step") else None,
    )


class EvaluationLoop:
    def __init__(
        self,
        objective: TrainerObjective,
        binding: ArgumentBinding,
        placement: ModelPlacement,
        stops_for: StopSignals | None,
    ) -> None:
        self._objective, self._placement, self._stops_for = objective, placement, stops_for
        self._trainer, self._placed, self._backend = objective.trainer, objective.placed, objective.placed.backend
        self._settings, self._plan, self._group = binding.settings(), binding.plan, binding.data_group
        self._current = binding.engine.current
        self._losses: list[BatchLoss] = []
        self._sample: list[Batch] = []
        #: The examples of each step so far, over all ranks.
        self._sizes: list[int] = []
        #: The names of the outputs so far.
        self._found: set[str] = set()
        self._joiner = OutputJoiner(self._settings.gather_objects)
        self._outputs = KeptOutputs(self._joiner, joins=self._settings.concatenate_batches)
        self._padding = Padding()
        self._speedups = ActiveSpeedups(binding.engine.speedups, objective, binding.plan)
        self._limit = MemoryLimit(
            objective,
            placement.examples_that_fit,
            binding.plan,
            retries=self._settings.auto_find_batch_size,
            advice="Lower per_device_eval_batch_size.",
        )

    def run(self, loader: PreparedLoader, predicting: bool, prefix: str) -> EvalLoopOutput:
        self._trainer.callback_handler.eval_dataloader = loader
        loader.keep_last()
        self._enter_evaluation_mode()
        with self._placement.running():
            metrics = self._evaluate_all(loader, keep_outputs=predicting or not self._settings.batch_eval_metrics)
            if not self._sizes:
                raise empty("test set" if predicting else "evaluation set")
            has_loss = self._losses and self._backend.capabilities.real_results
            loss = {f"{prefix}_loss": self._full_loss()} if has_loss else {}
        self._placed.sharding.release(self._placed.model)
        check_evaluation(self._trainer, self._found, predicting=predicting)
        arrays = map_tensors(nested_numpify, self._outputs.take())
        metrics = {
            **denumpify_detensorize(metrics if self._settings.batch_eval_metrics else self._metrics(arrays)),
            **loss,
        }
        named = {key if key.startswith(f"{prefix}_") else f"{prefix}_{key}": value for key, value in metrics.items()}
        return EvalLoopOutput(arrays.get("predictions"), arrays.get("label_ids"), named, sum(self._sizes))

    def _enter_evaluation_mode(self) -> None:
        trainer = self._trainer
        if self._settings.eval_dtype is not None and not trainer.is_in_train:
            if self._placed.mesh.shards_models:
                raise refuse("Half-precision evaluation of a sharded model", "Use bf16=True or fp16=True instead.")
            trainer.model.to(self._settings.eval_dtype)
        trainer.model.eval()
        set_optimizer_mode(trainer.optimizer, training=False)

    def _evaluate_all(self, loader: PreparedLoader, keep_outputs: bool) -> Metrics:
        """Returns the metrics, if they are computed batch by batch."""
        source, metrics = loader.steps(loader.layout), {}
        with ExitStack() as until:
            for step, is_last in _marking_last(source.epoch(0)):
                if self._stops_for and self._stops_for.received():
                    raise EvaluationCutShort
                step = loader.synchronized(step)
                own = own_or_filler(step.micro_batches, self._group)
                if not self._sizes:
                    self._set_up(self._group.broadcast_object(own.batch), source, until)
                self._trainer.accelerator.end_of_dataloader = is_last
                outputs = self._evaluate(step, own)
                self._found.update(outputs, ["loss"] if self._losses else [])
                notify(self._trainer, "on_prediction_step")
                if self._settings.batch_eval_metrics:
                    metrics = self._metrics(map_tensors(self._backend.move, outputs), compute_result=is_last)
                if keep_outputs:
                    self._outputs.add(outputs, self._sizes[-1])
        if (note := source.note()) is not None:
            self._plan.record("evaluation data", *note)
        return metrics

    def _set_up(self, batch: Batch, source: StepSource, until: ExitStack) -> None:
        self._limit.find_obstacle(batch)
        self._padding = choose_padding(self._objective, batch, source.layout.micro_batch_size, self._plan)
        self._speedups.choose(batch, source.count or math.inf, None, until)
        until.enter_context(self._objective.autocast())
        until.enter_context(checking_masks_on_the_host())

    def _evaluate(self, step: Step, own: MicroBatch) -> Outputs:
        (padding,) = self._padding.shared([own.batch], self._group)
        if self._backend.capabilities.lazy and self._placed.mesh.shards_models:
            shapes_agree(self._placed, [own.batch], [padding])

        # A sharded model needs as many passes on each rank.
        def attempt() -> list[tuple[BatchLoss | None, Outputs, int]]:
            parts = own.split(None if self._placed.mesh.shards_models else self._limit.size)
            return [(*self._predict(part, padding), part.size) for part in parts]

        with replaced(self._current, weight=1.0, is_filler=not step.micro_batches):
            results = self._limit.run(attempt)
        everyone = all_gather_nested(results if step.micro_batches else [], self._group)
        losses, outputs, sizes = zip(*chain.from_iterable(everyone), strict=True)
        self._sizes.append(sum(sizes))
        self._losses += filter(None, losses)
        return self._joiner.join(outputs, sizes)

    def _predict(self, micro_batch: MicroBatch, padding: Padding) -> tuple[BatchLoss | None, Outputs]:
        """Compute one micro-batch's loss and outputs, on the host."""
        trainer, include, batch = self._trainer, self._settings.include_for_metrics, micro_batch.batch
        self._limit.in_hand, custom_loss = micro_batch, self._objective.label_rules.custom_loss
        counts = CountsByUnit(batch, micro_batch.size, trainer.label_names, custom_loss=custom_loss)
        if len(self._sample) < _SAMPLED_BATCHES and not unlabelled(batch, trainer.label_names):
            self._sample.append(map_tensors(torch.clone, batch))
        inputs = batch[getattr(trainer.model, "main_input_name", "input_ids")] if "inputs" in include else None
        padded = padding.at_most(self._limit.size).apply(batch)
        with self._speedups.applied(padded.batch), self._objective.sparing_outputs():
            loss, logits, labels = self._objective.predictions(padded.batch)
        if logits is not None and trainer.preprocess_logits_for_metrics is not None:
            logits = trainer.preprocess_logits_for_metrics(logits, labels)
        self._backend.end_step()
        loss, logits, labels = to_host((loss, logits, labels))
        losses = loss.mean().repeat(micro_batch.size) if loss is not None and "loss" in include else None
        logits, labels = padded.trim((logits, labels))
        outputs = {"predictions": logits, "label_ids": labels, "inputs": inputs, "losses": losses}
        present = {name: value for name, value in outputs.items() if value is not None}
        return None if loss is None else BatchLoss(loss.mean().item(), counts), present

    def _metrics(self, outputs: Outputs, **keywords: bool) -> Metrics:
        compute = self._trainer.compute_metrics
        has_outputs = self._backend.capabilities.real_results and {"predictions", "label_ids"} <= outputs.keys()
        if compute is None or not has_outputs:
            return {}
        return compute(EvalPrediction(**outputs), **keywords) or {}

    def _full_loss(self) -> float:
        """The loss that the full set would have as one batch."""
        if len(self._losses) == 1:
            return self._losses[0].value
        weighting = self._find_weighting()
        counted = [(loss.value, loss.counts.under(weighting)) for loss in self._losses]
        total = sum(count for _, count in counted)
        return sum(value * weighting.weight(count, total) for value, count in counted if count) if total else math.nan

    def _find_weighting(self) -> Weighting:
        if (found := find_weighting(self._objective, self._sample)) is None:
            return self._losses[0].counts.likeliest
        reason = (
            f"checked on {found.evidence}: it reproduces the full-batch loss"
            if found.exact
            else "the closest; batch size matters"
        )
        self._plan.record("evaluation loss", str(found), reason)
        return found


def _marking_last(steps: Iterator[Step]) -> Iterator[tuple[Step, bool]]:
    upcoming = next(steps, None)
    while upcoming is not None:
        step, upcoming = upcoming, next(steps, None)
        yield step, upcoming is None
