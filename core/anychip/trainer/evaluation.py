"""The evaluation loop: every row once and in order, with a loss that no batch size changes."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers.trainer_pt_utils import nested_concat, nested_numpify
from transformers.trainer_utils import EvalLoopOutput, EvalPrediction, denumpify_detensorize

from anychip.arguments.choices import refuse
from anychip.batching import SharedLoader, Step, any_batch, chunks, map_tensors, own_or_spare, row_count
from anychip.batching.padding import Padded, Padding
from anychip.checks import Weighting, unlabelled
from anychip.checks.weighting import IGNORED, Counts
from anychip.randomness import rng_state, set_rng_state
from anychip.runtime.placed_model import is_sharded
from anychip.trainer.data_checks import empty
from anychip.trainer.loss_trials import loss_communicates, padding_for, weighting_for
from anychip.trainer.memory import RowLimit
from anychip.trainer.mixed_precision import autocast_forward
from anychip.trainer.session import Session
from anychip.trainer.speedups import Speedups
from anychip.trainer.stopping import EvaluationCutShortError

_SAMPLED_BATCHES = 4


@dataclass(frozen=True)
class BatchLoss:
    value: float
    counts: Counts


@dataclass(frozen=True)
class Result:
    """One process's batch, on the host."""

    loss: BatchLoss | None
    #: Whichever of "predictions", "label_ids", "inputs" and "losses" there are.
    outputs: dict[str, Any]


class EvaluationLoop:
    def __init__(self, session: Session, loss_only: bool | None, ignore_keys: list[str] | None) -> None:
        self._session, self._trainer, self._parts = session, session.trainer, session.parts
        self._settings = session.settings()
        self._loss_only = self._settings.prediction_loss_only if loss_only is None else loss_only
        self._ignore_keys = ignore_keys
        self._custom_loss = not session.has_stock_loss()
        self._losses: list[BatchLoss] = []
        self._outputs: list[dict[str, Any]] = []
        self._sample: list[Any] = []
        self._rows = 0
        self._padding = Padding()
        self._speedups = Speedups(session, training=False, loss_only=self._loss_only, ignore_keys=ignore_keys)
        self._limit = RowLimit(session, "evaluation")

    def run(self, dataloader: Any, predicting: bool, prefix: str) -> EvalLoopOutput:
        with _keeping_gradients(self._trainer):
            return self._run(dataloader, predicting, prefix)

    def _run(self, dataloader: Any, predicting: bool, prefix: str) -> EvalLoopOutput:
        trainer, placed = self._trainer, self._session.placed()
        loader = trainer.callback_handler.eval_dataloader = self._session.share_loader(dataloader, seeded=False)
        loader.keep_last()
        self._enter_evaluation_mode()

        metrics: dict[str, Any] = {}
        by_batch = self._settings.batch_eval_metrics
        with self._session.running(), ExitStack() as until:
            for step, last in _marking_last(loader.steps(loader.layout).epoch(0)):
                self._give_way_to_a_stop()
                step = loader.in_step(step)
                batch = own_or_spare(step.pieces, self._parts.groups.data)
                if not self._rows:
                    self._prepare(batch, loader, until)
                outputs = self._evaluate(step, batch)
                self._session.notify("on_prediction_step")
                if by_batch:
                    metrics = self._metrics(map_tensors(self._parts.backend.move, outputs), compute_result=last)
                if predicting or not by_batch:
                    self._outputs.append(outputs)
        if (note := loader.steps(loader.layout).note()) is not None:
            self._session.plan.record("evaluation data", *note)
        if not self._rows:
            raise empty("test set" if predicting else "evaluation set")

        arrays = self._arrays()
        metrics = dict(denumpify_detensorize(metrics if by_batch else self._metrics(arrays)))
        if self._losses and self._parts.backend.capabilities.real_results:
            metrics[f"{prefix}_loss"] = self._whole_loss()
        placed.sharding.release(trainer.model)
        named = {key if key.startswith(f"{prefix}_") else f"{prefix}_{key}": value for key, value in metrics.items()}
        return EvalLoopOutput(arrays.get("predictions"), arrays.get("label_ids"), named, self._rows)  # type: ignore[arg-type]

    def _enter_evaluation_mode(self) -> None:
        trainer = self._trainer
        if self._settings.eval_dtype is not None and not trainer.is_in_train:
            if is_sharded(trainer.model):
                raise refuse("Half-precision evaluation of a sharded model", "Use bf16=True or fp16=True instead.")
            trainer.model.to(self._settings.eval_dtype)
        trainer.model.eval()
        if callable(getattr(trainer.optimizer, "eval", None)):
            trainer.optimizer.eval()

    def _give_way_to_a_stop(self) -> None:
        stop = self._session.stop
        if stop.may_cut_evaluation:
            stop.count(self._parts.groups.world.sum_numbers(stop.votes()))
            if stop.agreed:
                raise EvaluationCutShortError

    def _prepare(self, batch: Any, loader: SharedLoader, until: ExitStack) -> None:
        session = self._session
        self._limit.find_obstacle(lambda: loss_communicates(session, batch, training=False))
        if wanted := session.wanted_padding(loader.layout.piece_rows):
            self._padding = padding_for(session, any_batch([batch], self._parts.groups.data), wanted, training=False)
        batches = loader.steps(loader.layout).count or math.inf
        self._speedups.choose(batch, batches, None, until)
        until.enter_context(autocast_forward(self._trainer.model, self._parts))

    def _evaluate(self, step: Step, batch: Any) -> dict[str, Any]:
        group = self._parts.groups.data
        self._parts.share.set(spare=not step.pieces)
        try:
            own = self._predict_within_limit(batch, sum(step.piece_rows) or row_count(batch))
        finally:
            self._parts.share.set()
        results = [each for theirs in group.all_gather_object(own if step.pieces else []) for each in theirs]
        self._rows += step.rows
        self._losses += [each.loss for each in results if each.loss is not None]
        return _joined([each.outputs for each in results], self._settings.gather_objects)

    def _predict_within_limit(self, batch: Any, rows: int) -> list[Result]:
        limit, backend = self._limit, self._parts.backend
        generators = rng_state(backend) if limit.retries else {}

        def attempt() -> list[Result]:
            results = []
            # A sharded model needs as many passes in each process.
            for piece, count in [(batch, rows)] if self._parts.new_model_parallel else limit.cut(batch, rows):
                limit.in_hand = (piece, count)
                results.append(self._predict(piece, self._padding.at_most(limit.rows).apply(piece), count))
            return results

        return limit.run(attempt, lambda: set_rng_state(generators, backend))

    def _predict(self, batch: Any, padded: Padded, rows: int) -> Result:
        trainer, include = self._trainer, self._settings.include_for_metrics
        counts = Counts(batch, rows, trainer.label_names, by_class=self._custom_loss)
        if len(self._sample) < _SAMPLED_BATCHES and not unlabelled(batch, trainer.label_names):
            self._sample.append(map_tensors(torch.clone, batch))
        inputs = batch[getattr(trainer.model, "main_input_name", "input_ids")] if "inputs" in include else None
        with self._speedups.applied(padded.batch):
            loss, logits, labels = trainer.prediction_step(
                trainer.model, padded.batch, self._loss_only, ignore_keys=self._ignore_keys
            )
        if logits is not None and trainer.preprocess_logits_for_metrics is not None:
            logits = trainer.preprocess_logits_for_metrics(logits, labels)
        self._parts.backend.end_step()
        loss, logits, labels = map_tensors(_to_host, (loss, logits, labels))
        losses = loss.mean().repeat(rows) if loss is not None and "loss" in include else None
        logits, labels = padded.trim((logits, labels))
        outputs = {"predictions": logits, "label_ids": labels, "inputs": inputs, "losses": losses}
        return Result(
            None if loss is None else BatchLoss(loss.mean().item(), counts),
            {name: value for name, value in outputs.items() if value is not None},
        )

    def _arrays(self) -> dict[str, Any]:
        if self._settings.concatenate_batches:
            return map_tensors(nested_numpify, _joined(self._outputs, self._settings.gather_objects))  # type: ignore[no-any-return]
        names = self._outputs[0] if self._outputs else ()
        return {name: [map_tensors(nested_numpify, outputs[name]) for outputs in self._outputs] for name in names}

    def _metrics(self, outputs: dict[str, Any], **keywords: bool) -> dict[str, Any]:
        compute = self._trainer.compute_metrics
        if (
            compute is None
            or not self._parts.backend.capabilities.real_results
            or not {"predictions", "label_ids"} <= outputs.keys()
        ):
            return {}
        return compute(EvalPrediction(**outputs), **keywords) or {}

    def _whole_loss(self) -> float:
        """The loss that the whole set would have as one batch."""
        if len(self._losses) == 1:
            return self._losses[0].value
        weighting = self._find_weighting()
        counted = [(loss.value, loss.counts.under(weighting)) for loss in self._losses]
        total = sum(count for _, count in counted)
        return sum(value * weighting.share(count, total) for value, count in counted if count) if total else np.nan

    def _find_weighting(self) -> Weighting:
        if (found := weighting_for(self._session, self._sample, training=False)) is None:
            return self._losses[0].counts.likeliest
        reason = "batches weighted so gave the loss of the whole" if found.exact else "the closest; batch size matters"
        self._session.plan.record("evaluation loss", str(found), reason)
        return found


@contextmanager
def _keeping_gradients(trainer: Any) -> Iterator[None]:
    """A callback may evaluate in the middle of a step, and a trial clears the gradients."""
    optimized = (weight for group in getattr(trainer.optimizer, "param_groups", ()) for weight in group["params"])
    kept = {weight: weight.grad for weight in (*trainer.model.parameters(), *optimized) if weight.grad is not None}
    try:
        yield
    finally:
        for weight, gradient in kept.items() if trainer.is_in_train else ():
            weight.grad = gradient


def _to_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().cpu()


def _marking_last(steps: Iterator[Step]) -> Iterator[tuple[Step, bool]]:
    upcoming = next(steps, None)
    while upcoming is not None:
        step, upcoming = upcoming, next(steps, None)
        yield step, upcoming is None


def _joined(outputs: list[dict[str, Any]], lists_hold_rows: bool = False) -> dict[str, Any]:
    """Joins in pairs: appending each batch to all before it would copy the first ones again and again."""
    if lists_hold_rows and outputs:
        lists = [name for name, value in outputs[0].items() if isinstance(value, list)]
        others = _joined([{name: each[name] for name in each if name not in lists} for each in outputs])
        return {**others, **{name: [row for each in outputs for row in each[name]] for name in lists}}
    while len(outputs) > 1:
        outputs = [
            nested_concat(pair[0], pair[1], IGNORED) if len(pair) == 2 else pair[0] for pair in chunks(outputs, 2)
        ]
    return outputs[0] if outputs else {}
