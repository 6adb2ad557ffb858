"""The training loop: epochs, steps, and the stock Trainer's callback events around them."""

import copy
import sys
import time
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from transformers.trainer_utils import TrainOutput, speed_metrics

from anychip.attributes import replaced
from anychip.batching.cursor import DataCursor, Position
from anychip.batching.prepared_loader import PreparedLoader
from anychip.batching.steps import Step
from anychip.checkpoints.reader import open_checkpoint
from anychip.errors import warn
from anychip.randomness import rng_state, set_rng_state
from anychip.runtime.step.phases import enter_phase
from anychip.runtime.step.signals import StopSignals, is_only_listener
from anychip.trainer.binding import ArgumentBinding
from anychip.trainer.checkpointing import TrainerCheckpoints
from anychip.trainer.compat.base_trainer import BaseTrainer, notify
from anychip.trainer.compat.private_calls import Metrics, PrivateCalls, Trial
from anychip.trainer.data_checks import no_steps, nothing_labelled
from anychip.trainer.evaluation import EvaluationCutShort
from anychip.trainer.performance import PerformanceMeter
from anychip.trainer.profiling import StepProfiler
from anychip.trainer.reporting import PlanPrinter, report_plan
from anychip.trainer.resuming import had_stopped_early
from anychip.trainer.run_record import RunRecord
from anychip.trainer.trainer_step import TrainerStep
from anychip.trainer.training_log import TrainingLog

_CONTROL_FLAGS = ("should_training_stop", "should_epoch_stop", "should_save", "should_evaluate", "should_log")


@dataclass(frozen=True)
class Duration:
    max_steps: int
    epochs: int
    #: For a stream of unknown length, the full run.
    steps_per_epoch: int
    #: Whether the steps alone end the run, since earlier epochs were of another length.
    by_steps: bool = False

    def is_over(self, steps: int, epochs: int) -> bool:
        return steps >= self.max_steps or (epochs >= self.epochs and not self.by_steps)


@dataclass(kw_only=True)
class TrainingLoop:
    trainer: BaseTrainer
    binding: ArgumentBinding
    loader: PreparedLoader
    cursor: DataCursor
    step: TrainerStep
    log: TrainingLog
    checkpoints: TrainerCheckpoints
    record: RunRecord
    duration: Duration
    resumed: bool
    trial: Trial
    ignore_keys: list[str] | None
    #: Set while the loop's own evaluation runs. One that a callback starts could not be started again.
    evaluation_stops_for: StopSignals | None = None

    def __post_init__(self) -> None:
        engine, self._settings = self.binding.engine, self.binding.settings()
        self._backend, self._mesh, self._private = engine.backend, engine.mesh, PrivateCalls(self.trainer)
        self._has_results, self._is_first_rank = engine.backend.capabilities.real_results, engine.mesh.world.rank == 0
        self._signals = StopSignals(engine.mesh.world)
        self._printer = PlanPrinter(self.binding.plan, quiet=self._settings.quiet or not self._is_first_rank)
        self._saw_labels = self.resumed
        self._written: tuple[int, Position] | None = None
        self._meter, done = PerformanceMeter(self.binding, self.trainer.model), self.trainer.state.global_step
        self._profiler = StepProfiler(self.binding, self.checkpoints.run_folder, done, self.duration.max_steps)

    def run(self, until: ExitStack) -> TrainOutput:
        trainer, self._started = self.trainer, time.time()
        self._printer.show_news()
        until.enter_context(self._signals.listening())
        until.callback(self._profiler.finish)
        notify(trainer, "on_train_begin")
        trainer.model.train()
        if self._settings.eval_on_start and not self.resumed and self._evaluate(skip_scheduler=True) is None:
            self._signals.exit()  # Nothing new is there to save.
        if self.resumed and had_stopped_early(trainer):
            warn("The checkpoint is of a run that stopped early, so no step is taken.")
            trainer.control.should_training_stop = True
        if self.record.pending:
            self._serve_pending()
        while not self._is_over():
            self._epoch(until)
        return self._finish()

    def _is_over(self) -> bool:
        trainer, position = self.trainer, self.cursor.position
        return trainer.control.should_training_stop or self.duration.is_over(trainer.state.global_step, position.epoch)

    def _finish(self) -> TrainOutput:
        trainer, log = self.trainer, self.log
        trainer.store_flos()
        with self._meter.working:
            log.finish()
        self._profiler.finish()
        self.checkpoints.catch_up(waiting=True)
        self.step.finish()
        metrics = speed_metrics("train", self._started, num_samples=log.examples, num_steps=log.steps)
        metrics.update(
            total_flos=trainer.state.total_flos, train_loss=log.mean_loss, **log.counts(), **self._meter.summary()
        )
        self._private.add_memory_metrics(metrics)
        logs_so_far = list(trainer.state.log_history)
        trainer.log(metrics)
        best = trainer.state.best_model_checkpoint if self._settings.load_best_model_at_end else None
        if best is not None:
            self._private.load_best_model(open_checkpoint(Path(best), self._mesh, only_weights=True).folder)
        notify(trainer, "on_train_end")
        self.checkpoints.catch_up(waiting=True)
        self._private.finish_pushing()
        # The signal would end the script before it saves. The best model is in a checkpoint already.
        if self._signals.received() and best is None and is_only_listener(self._signals):
            trainer.state.log_history = logs_so_far  # The resumed run logs its own summary.
            self._save_and_exit()
        return TrainOutput(trainer.state.global_step, log.mean_loss, metrics)

    def _serve_pending(self) -> None:
        """Do what the run was about to do when it was stopped."""
        vars(self.trainer.control).update(dict.fromkeys(self.record.pending, True))
        self.record.pending = []
        self.cursor.restore_generators()
        self._log_evaluate_save()
        if self.cursor.resumed:
            self.cursor.resumed.update(rng_state(self._backend))

    def _epoch(self, until: ExitStack) -> None:
        trainer, cursor = self.trainer, self.cursor
        if not cursor.position.rows:
            cursor.restore_generators()
        notify(trainer, "on_epoch_begin")
        # One step is read ahead, as in the stock Trainer, whose random draws come in this order.
        with nullcontext() if cursor.position.rows else self._meter.loading:  # Finding the place to resume is set-up.
            cursor.open_epoch(read_ahead=True)
        if (note := cursor.source.note()) is not None:
            self.binding.plan.record("training data", *note)
        if cursor.upcoming is None and not cursor.position.rows:
            self._stop_for_lack_of_data()
        while (step := cursor.upcoming) and not (
            trainer.control.should_epoch_stop or trainer.control.should_training_stop
        ):
            self._stop_if_signalled()
            with self._profiler.step(trainer.state.global_step + 1):
                self._take(self._prepared(step, until))
            self._log_evaluate_save()
        if cursor.upcoming is None or trainer.control.should_epoch_stop:
            cursor.end_epoch()
        notify(trainer, "on_epoch_end")
        self._log_evaluate_save()
        self._stop_if_signalled()

    def _stop_for_lack_of_data(self) -> None:
        state = self.trainer.state
        if state.global_step == 0:
            raise no_steps(self.cursor.source.layout)
        warn(
            f"The training data gave no examples when it was read again, so training stops at step "
            f"{state.global_step} of {state.max_steps}. For more epochs, make its __iter__ start afresh."
        )
        self.trainer.control.should_training_stop = True

    def _prepared(self, step: Step, until: ExitStack) -> Step:
        """Read the next step ahead, and return this one as all the ranks of a model have it."""
        self._meter.begin(step)
        enter_phase("data")
        with self._meter.loading:
            self.cursor.read_ahead()
        with self._meter.working:
            step = self.loader.synchronized(step)
        if not self.step.is_set_up:
            enter_phase("checks")
            self.step.set_up(step, self.cursor.source.layout, until)
            self._printer.show_news()
        return step

    def _take(self, step: Step) -> None:
        trainer, cursor = self.trainer, self.cursor
        enter_phase("preparation")
        notify(trainer, "on_step_begin")
        with self._meter.working:
            verdict, state = self.step.run(step, ends_epoch=cursor.upcoming is None), trainer.state
        enter_phase("callbacks")
        self.log.add(step, self.step.learning_rate, self.step.was_split)
        self._saw_labels = self._saw_labels or verdict is not None
        if not self._saw_labels and (cursor.upcoming is None or state.global_step + 1 == state.max_steps):
            raise nothing_labelled()
        cursor.advance(step)
        state.global_step += 1
        state.epoch = cursor.position.epoch + cursor.position.steps / self.duration.steps_per_epoch
        notify(trainer, "on_step_end")
        if self.log.steps == 1 and self._is_first_rank and self._has_results:
            self._printer.show_news()
            report_plan(self.binding.plan, trainer.callback_handler.callbacks, state.global_step)

    def _log_evaluate_save(self) -> None:
        trainer = self.trainer
        self.checkpoints.catch_up(waiting=False)
        self._agree_on_control()
        if not self._has_results:
            self._only_compile()
        if trainer.control.should_log or trainer.control.should_evaluate or trainer.control.should_save:
            with self._meter.working:  # Each would wait for the steps that a lazy device is still running.
                self.log.watch.catch_up()
        if trainer.control.should_log and self.log.has_news:
            trainer.store_flos()
            trainer.log(self.log.take_logs() | self._meter.take_logs(), self._started)
            self._agree_on_control()
        if trainer.control.should_evaluate:
            if (metrics := self._evaluate()) is None:
                trainer.control.should_evaluate = True
                self._save_and_exit()
            is_best = self._private.is_new_best(metrics, self.trial)
            if self._settings.save_only_best:
                trainer.control.should_save = is_best
                if is_best:  # transformers 4.57 forgets this one.
                    trainer.state.best_global_step = trainer.state.global_step
            self._agree_on_control()
        if trainer.control.should_save:
            self._save()
            self._agree_on_control()

    def _evaluate(self, skip_scheduler: bool = False) -> Metrics | None:
        """Gives `None` if a signal has cut the evaluation short, and then leaves the generators as they were."""
        before = rng_state(self._backend)
        try:
            with replaced(self, evaluation_stops_for=self._signals):
                return self._private.evaluate(self.trial, self.ignore_keys, skip_scheduler=skip_scheduler) or {}
        except EvaluationCutShort:
            set_rng_state(before, self._backend)
            return None

    def _save(self) -> None:
        self._private.save_checkpoint(self.trial, self.checkpoints.home())
        if self.checkpoints.is_unfinished:  # It is announced once it is complete.
            self.trainer.control.should_save = False
        else:
            self.checkpoints.announce()

    def _stop_if_signalled(self) -> None:
        if self._signals.agreed:
            self._save_and_exit()

    def _save_and_exit(self) -> NoReturn:
        state, control, record = self.trainer.state, self.trainer.control, self.record
        flags = ("should_evaluate", "should_save", *["should_training_stop"] * (state.global_step < state.max_steps))
        record.pending = [name for name in flags if getattr(control, name)]
        is_saved = not (record.pending or record.weights_only) and self._written == self._place()
        if self._has_results and not is_saved:
            self._save()
        self.checkpoints.catch_up(waiting=True)
        if self._has_results and self._is_first_rank:
            print(
                f"anychip: stopped at step {state.global_step}, and saved {self.checkpoints.last}. To go on, run "
                "again with resume_from_checkpoint='auto', or the flag --resume-from-checkpoint auto.",
                file=sys.stderr,
            )
        self._signals.exit()

    def _place(self) -> tuple[int, Position]:
        return self.trainer.state.global_step, copy.copy(self.cursor.position)

    def _only_compile(self) -> None:
        """Compile the evaluation's own graphs. Its results must not reach a schedule, a search or a checkpoint."""
        if self.trainer.control.should_evaluate:
            self.trainer.evaluate(ignore_keys=self.ignore_keys)
        vars(self.trainer.control).update(should_log=False, should_evaluate=False, should_save=False)

    def _agree_on_control(self) -> None:
        """A callback may ask on one rank only, and the others would wait for it for ever."""
        control = self.trainer.control
        asked = self._signals.vote([bool(getattr(control, name)) for name in _CONTROL_FLAGS])
        vars(control).update(zip(_CONTROL_FLAGS, asked, strict=True))

    def write_checkpoint(self) -> None:
        self.log.watch.catch_up()
        self.record.position = self.cursor.position
        # A run that is stopped saves in order to go on.
        self.record.weights_only = self._settings.save_only_model and not self._signals.agreed
        self.checkpoints.write()
        self._written = self._place()
