"""The training loop: epochs, steps, and the stock Trainer's callback events around them."""

import copy
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau
from tqdm.auto import tqdm
from transformers.trainer_utils import TrainOutput, speed_metrics

from anychip.batching import Step
from anychip.errors import warn
from anychip.plan import Plan
from anychip.randomness import RngState, rng_state, set_rng_state
from anychip.runtime.storage import open_checkpoint
from anychip.trainer import changes, resuming, setup
from anychip.trainer.checkpointing import Checkpoints
from anychip.trainer.data_checks import nothing_labelled
from anychip.trainer.run_record import Position, Run
from anychip.trainer.session import Session
from anychip.trainer.stepping import Stepper
from anychip.trainer.stopping import EvaluationCutShortError
from anychip.trainer.tally import Tally

_CONTROL_FLAGS = ("should_training_stop", "should_epoch_stop", "should_save", "should_evaluate", "should_log")


class TrainingLoop:
    def __init__(
        self, session: Session, resume_from: Any, trial: Any, ignore_keys: list[str] | None, cleanup: ExitStack
    ) -> None:
        self._session, self._trainer, self._settings = session, session.trainer, session.settings()
        self._trial, self._ignore_keys = trial, ignore_keys
        self._checkpoints = Checkpoints(session, trial, cleanup)
        resume_from = session.parts.groups.world.broadcast_object(resume_from)
        if self._settings.saves and session.parts.backend.capabilities.real_results:
            self._checkpoints.take_folder()
        resume = resuming.find_resume(session, resume_from, self._checkpoints.run_folder)
        self._resumed = resume is not None
        self._written: tuple[int, Position] | None = None
        self._run = run = resume.run if resume else Run()
        session.resumed_step_rows, session.rows_that_fit = run.step_rows, run.rows_that_fit
        session.private.begin_training()
        cleanup.callback(session.stop_workers)
        self._loader, self._steps = setup.open_data(session)
        changes.settle_settings(session, run)
        if not changes.settle_data(session, run, self._loader):
            setup.check_labels(session, self._loader)
        run.step_rows = self._steps.layout.step_rows
        self._duration = setup.plan_duration(session, self._steps, run.set_was_replaced)
        with changes.learning_rate_in_force(session, run):
            self._updater = setup.create_updater(session, self._duration)
        self._trainer.state = setup.fresh_state(session)
        self._saved_rng = resuming.restore(session, resume, self._updater) if resume else None
        #: The host's generators before the epoch's order was drawn, and before the next step was loaded.
        self._data_rng = {name: (self._saved_rng or {}).get(name) for name in ("epoch_start", "before_read_ahead")}
        self._position = run.position = self._starting_position()
        for _ in range(self._trainer.state.global_step if run.weights_only else 0):
            self._advance_schedule()
        self._stepper = Stepper(session, self._updater, self._steps.layout, run, cleanup)
        cleanup.enter_context(session.running())
        self._tally = Tally(session, run.tally, self._trainer.state.global_step if resume else None)
        setup.announce(session, self._loader, self._duration, trial)
        self._checkpoints.begin(run, resume)
        self._shown = Plan()
        self._show_plan()
        cleanup.enter_context(session.stop.listening())

    def _show_plan(self) -> None:
        """The decisions that have not been shown yet."""
        news = Plan()
        for topic, made in self._session.plan.items():
            if self._shown.get(topic) != made:
                news.record(topic, made.value, made.reason)
                self._shown.record(topic, made.value, made.reason)
        if news and not self._settings.quiet and self._session.parts.processes.rank == 0:
            tqdm.write(str(news), file=sys.stderr)

    def _starting_position(self) -> Position:
        position = self._run.position
        if position is None:
            epoch, steps = divmod(self._trainer.state.global_step, self._duration.steps_per_epoch)
            position = Position(epoch, steps, steps * self._steps.layout.step_rows)
        return Position(position.epoch) if self._settings.ignore_data_skip else position

    def run(self) -> TrainOutput:
        trainer, private = self._trainer, self._session.private
        self._started = time.time()
        self._session.notify("on_train_begin")
        trainer.model.train()
        if self._settings.eval_on_start and not self._resumed:
            self._evaluate_on_start()
        if self._resumed and resuming.had_stopped_early(trainer):
            warn("The checkpoint is of a run that stopped early, so no step is taken.")
            trainer.control.should_training_stop = True
        if self._run.pending:
            self._serve_pending()
        while self._has_more_to_do():
            self._epoch()

        trainer.store_flos()
        self._tally.finish()
        metrics = speed_metrics("train", self._started, num_samples=self._tally.rows, num_steps=self._tally.steps)
        metrics.update(total_flos=trainer.state.total_flos, train_loss=self._tally.mean_loss, **self._tally.counts())
        private.add_memory_metrics(metrics)
        trainer.log(metrics)
        if self._settings.load_best_model_at_end and trainer.state.best_model_checkpoint is not None:
            best = Path(trainer.state.best_model_checkpoint)
            private.load_best_model(open_checkpoint(self._session.parts, best, only_weights=True).folder)
        self._session.notify("on_train_end")
        private.finish_pushing()
        return TrainOutput(trainer.state.global_step, self._tally.mean_loss, metrics)

    def _evaluate_on_start(self) -> None:
        try:
            with self._session.stop.cutting_evaluation():
                self._session.private.evaluate(self._trial, self._ignore_keys, skip_scheduler=True)
        except EvaluationCutShortError:
            raise self._session.stop.ending() from None  # Nothing new is there to save.

    def _serve_pending(self) -> None:
        """Do what the run was about to do when it was stopped."""
        vars(self._trainer.control).update(dict.fromkeys(self._run.pending, True))
        self._run.pending, saved, backend = [], self._saved_rng or {}, self._session.parts.backend
        if saved:
            self._set_rng(saved)
        self._log_evaluate_save()
        saved.update(rng_state(backend))

    def _rng(self) -> RngState:
        return {**rng_state(), "own": self._steps.own_state()}

    def _set_rng(self, state: RngState) -> None:
        set_rng_state(state, self._session.parts.backend)
        self._steps.set_own_state(state.get("own", {}))

    def _has_more_to_do(self) -> bool:
        trainer = self._trainer
        steps_left = trainer.state.global_step < self._duration.max_steps
        epochs_left = self._position.epoch < self._duration.epoch_limit
        return steps_left and epochs_left and not trainer.control.should_training_stop

    def _epoch(self) -> None:
        saved, self._saved_rng = self._saved_rng, None
        if saved and not self._position.rows:
            self._set_rng(saved)
        self._session.notify("on_epoch_begin")
        steps, upcoming = self._begin_reading(saved if self._position.rows else None)
        if upcoming is None and not self._position.rows:
            self._stop_for_lack_of_rows()
        control = self._trainer.control
        while upcoming is not None and not (control.should_epoch_stop or control.should_training_stop):
            # One step is read ahead, as in the stock Trainer, whose random draws come in this order.
            self._stop_if_asked()
            self._data_rng["before_read_ahead"] = self._rng()
            step, upcoming = upcoming, next(steps, None)
            self._step(self._loader.in_step(step), ends_epoch=upcoming is None)
            control = self._trainer.control
        if upcoming is None or control.should_epoch_stop:
            self._position = self._run.position = Position(self._position.epoch + 1)
        self._session.notify("on_epoch_end")
        self._log_evaluate_save()
        self._stop_if_asked()

    def _begin_reading(self, saved: RngState | None) -> tuple[Iterator[Step], Step | None]:
        """The epoch's remaining steps. In a resumed one, each random draw is made from the state it first had."""
        if saved and saved.get("epoch_start"):
            self._set_rng(saved["epoch_start"])
        self._data_rng["epoch_start"] = self._rng()
        steps = self._steps.epoch(self._position.epoch, self._position.rows)
        if saved and saved.get("before_read_ahead"):
            self._set_rng(saved["before_read_ahead"])
        self._data_rng["before_read_ahead"] = self._rng()
        first = next(steps, None)
        if saved:
            self._set_rng(saved)
        if (note := self._steps.note()) is not None:
            self._session.plan.record("training data", *note)
        return steps, first

    def _stop_for_lack_of_rows(self) -> None:
        state = self._trainer.state
        if state.global_step == 0:
            raise setup.no_steps(self._steps)
        warn(
            f"The training data gave no rows when it was read again, so training stops at step {state.global_step} "
            f"of {state.max_steps}. For more epochs, make its __iter__ start afresh."
        )
        self._trainer.control.should_training_stop = True

    def _step(self, step: Step, ends_epoch: bool) -> None:
        state, position = self._trainer.state, self._position
        self._session.notify("on_step_begin")
        verdict = self._stepper.run(step)
        if not self._tally.steps:  # The first step has made decisions of its own.
            self._show_plan()
        self._tally.add(step, verdict, self._stepper.was_split)
        if not (self._tally.saw_labels or self._resumed) and (ends_epoch or state.global_step + 1 == state.max_steps):
            raise nothing_labelled()
        if verdict is None or verdict.goes_ahead:
            self._advance_schedule()
        position.steps += 1
        position.rows += step.rows
        state.global_step += 1
        state.epoch = position.epoch + position.steps / self._duration.steps_per_epoch
        self._session.notify("on_step_end")
        self._log_evaluate_save()

    def _advance_schedule(self) -> None:
        scheduler = self._trainer.lr_scheduler
        # These follow a metric, and move at evaluations.
        if not isinstance(scheduler, ReduceLROnPlateau) and type(scheduler).__name__ != "GreedyLR":
            scheduler.step()

    def _log_evaluate_save(self) -> None:
        trainer, private = self._trainer, self._session.private
        self._agree_on_control()
        if not self._session.parts.backend.capabilities.real_results:
            self._only_compile()
        if trainer.control.should_log and self._tally.has_news:
            trainer.store_flos()
            trainer.log(self._tally.take_logs(), self._started)
            self._agree_on_control()
        if trainer.control.should_evaluate:
            is_best = private.is_new_best(self._evaluate(), self._trial)
            if self._settings.save_only_best:
                trainer.control.should_save = is_best
                if is_best:  # transformers 4.57 forgets this one.
                    trainer.state.best_global_step = trainer.state.global_step
            self._agree_on_control()
        if trainer.control.should_save:
            self._save()
            self._agree_on_control()

    def _evaluate(self) -> Any:
        before = rng_state(self._session.parts.backend)
        try:
            with self._session.stop.cutting_evaluation():
                return self._session.private.evaluate(self._trial, self._ignore_keys)
        except EvaluationCutShortError:
            set_rng_state(before, self._session.parts.backend)
        self._trainer.control.should_evaluate = True
        raise self._save_to_stop()

    def _save(self) -> None:
        self._session.private.save_checkpoint(self._trial)
        self._checkpoints.announce()

    def _stop_if_asked(self) -> None:
        if self._session.stop.agreed:
            raise self._save_to_stop()

    def _save_to_stop(self) -> SystemExit:
        state, control, parts = self._trainer.state, self._trainer.control, self._session.parts
        flags = ("should_evaluate", "should_save", *["should_training_stop"] * (state.global_step < state.max_steps))
        self._run.pending = [name for name in flags if getattr(control, name)]
        if parts.backend.capabilities.real_results:
            if self._run.pending or self._run.weights_only or self._written != (state.global_step, self._position):
                self._save()
            if parts.processes.rank == 0:
                print(
                    f"anychip: stopped at step {state.global_step}, and saved {self._checkpoints.last}. To go on, run "
                    "again with resume_from_checkpoint='auto', or the flag --resume-from-checkpoint auto.",
                    file=sys.stderr,
                )
            parts.groups.world.barrier()  # The launcher ends the others when the first one exits.
        return self._session.stop.ending()

    def _only_compile(self) -> None:
        """Evaluation has graphs of its own. Its results must not reach a schedule, a search or a checkpoint."""
        if self._trainer.control.should_evaluate:
            self._trainer.evaluate(ignore_keys=self._ignore_keys)
        vars(self._trainer.control).update(should_log=False, should_evaluate=False, should_save=False)

    def _agree_on_control(self) -> None:
        """A callback may ask in one process only, and the others would wait for it for ever."""
        control, stop = self._trainer.control, self._session.stop
        flags = [bool(getattr(control, name)) for name in _CONTROL_FLAGS]
        asked = self._session.parts.groups.world.sum_numbers([*flags, *stop.votes()])
        vars(control).update(zip(_CONTROL_FLAGS, map(bool, asked), strict=False))
        stop.count(asked[len(flags) :])

    def write_checkpoint(self) -> None:
        self._run.tally = self._tally.to_save()
        self._checkpoints.write(self._run, self._updater, {**self._data_rng, "own": self._steps.own_state()})
        self._written = (self._trainer.state.global_step, copy.copy(self._position))
