"""Adds up the steps' losses and tokens for the Trainer's logs."""

import math
import statistics

from anychip.batching.steps import Step
from anychip.batching.tensors import Batch
from anychip.errors import warn
from anychip.runtime.step.skipped_steps import SkipWatch
from anychip.trainer.binding import ArgumentBinding
from anychip.trainer.compat.base_trainer import BaseTrainer
from anychip.trainer.compat.private_calls import Metrics
from anychip.trainer.compilations import CompileWatch
from anychip.trainer.run_record import RunTotals


class TrainingLog:
    def __init__(self, trainer: BaseTrainer, binding: ArgumentBinding, totals: RunTotals) -> None:
        self._trainer, self._totals = trainer, totals
        self._settings, self._group, engine = binding.settings(), binding.data_group, binding.engine
        self._compilations = CompileWatch(engine.backend)
        self._grad_norm: float | None = None
        self._learning_rate = 0.0
        self.watch = SkipWatch(totals, self._settings.max_nonfinite_steps, engine.precision.loss_scale, self._add_loss)
        #: Since `train()` was called.
        self.steps = 0
        self.examples = 0
        self.has_news = False

    def add(self, step: Step, learning_rate: float, was_split: bool) -> None:
        self._totals.split_steps += was_split
        self.steps += 1
        self.examples += step.size
        self.has_news = True
        self._learning_rate = learning_rate
        if self._settings.count_tokens != "no":
            own = sum(self._tokens_in(each.batch) for each in step.micro_batches)
            self._trainer.state.num_input_tokens_seen += sum(self._group.all_gather_object(own))
        self._compilations.check(self.steps)

    def _add_loss(self, loss: float, grad_norm: float) -> None:
        totals, self._grad_norm = self._totals, grad_norm
        if math.isfinite(loss):
            totals.recent.append(loss)
            totals.total += loss
            totals.counted += 1
        elif not self._settings.filter_losses:
            totals.recent.append(math.nan)

    def finish(self) -> None:
        self.watch.catch_up()
        if self._totals.failures_in_a_row and self._totals.skipped_steps == self._trainer.state.global_step:
            raise self.watch.never_finite()

    def _tokens_in(self, batch: Batch) -> int:
        trainer, all_count = self._trainer, self._settings.count_tokens != "non_padding"
        if (inputs := batch.get(getattr(trainer.model, "main_input_name", "input_ids"))) is None:
            return 0
        if not all_count and "attention_mask" in batch:
            return int(batch["attention_mask"].sum())
        padding = getattr(trainer.processing_class, "pad_token_id", None)
        if not all_count and padding is None:
            warn("The batch has no attention mask and there is no padding token, so padding is counted as tokens seen.")
        return int(inputs.numel() if all_count or padding is None else (inputs != padding).sum())

    def take_logs(self) -> Metrics:
        """Report what happened since the last call. A skipped step adds no loss, rather than a loss of 0."""
        self.watch.catch_up()
        logs = {"loss": statistics.fmean(self._totals.recent)} if self._totals.recent else {}
        if self._grad_norm is not None:
            logs["grad_norm"] = self._grad_norm
        self._totals.recent, self._grad_norm, self.has_news = [], None, False
        return {**logs, "learning_rate": self._learning_rate, **self.counts()}

    def counts(self) -> Metrics:
        counts = {"skipped_steps": self._totals.skipped_steps, "split_steps": self._totals.split_steps}
        return {**{name: count for name, count in counts.items() if count}, **self._compilations.logs()}

    @property
    def mean_loss(self) -> float:
        totals = self._totals
        return totals.total / totals.counted if totals.counted else math.nan if self.steps else 0.0
