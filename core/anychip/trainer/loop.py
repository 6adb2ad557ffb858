"""The training loop: epochs, steps, and the stock Trainer's callback events around them."""

import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau
from transformers.trainer_utils import TrainOutput, speed_metrics

from anychip.batching import Step
from anychip.randomness import RngState, rng_state, set_rng_state
from anychip.trainer import checkpointing, setup
from anychip.trainer.checkpointing import Position, Resume, Run
from anychip.trainer.data_checks import nothing_labelled
from anychip.trainer.session import Session
from anychip.trainer.stepping import Stepper
from anychip.trainer.tally import Tally

_CONTROL_FLAGS = ("should_training_stop", "should_epoch_stop", "should_save", "should_evaluate", "should_log")


class TrainingLoop:
    def __init__(
        self,
        session: Session,
        resume: Resume | None,
        trial: Any,
        ignore_keys: list[str] | None,
        cleanup: ExitStack,
    ) -> None:
        self._session, self._trainer, self._trial, self._ignore_keys = (
            session,
            session.trainer,
            trial,
            ignore_keys,
        )
        self._settings = session.settings()
        self._resumed = resume is not None
        self._run = resume.run if resume else Run()
        session.resumed_step_rows = self._run.step_rows
        session.private.begin_training()
        self._loader, self._steps = setup.open_data(session)
        self._run.step_rows = self._steps.layout.step_rows
        self._duration = setup.plan_duration(session, self._steps)
        self._updater = setup.create_updater(session, self._duration)
        self._trainer.state = setup.fresh_state(session)
        self._saved_rng = checkpointing.restore(session, resume, self._updater) if resume else None
        self._position = self._run.position = self._starting_position()
        if resume and resume.weights_only:
            for _ in range(self._trainer.state.global_step):
                self._advance_schedule()
        self._stepper = Stepper(session, self._updater, self._steps.layout, self._run.weighting, cleanup)
        cleanup.enter_context(session.running())
        self._tally = Tally(session)
        setup.announce(session, self._loader, self._duration, trial)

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
        if self._settings.eval_on_start:
            private.evaluate(self._trial, self._ignore_keys, skip_scheduler=True)
        while self._has_more_to_do():
            self._epoch()

        trainer.store_flos()
        self._tally.finish()
        metrics = speed_metrics("train", self._started, num_samples=self._tally.rows, num_steps=self._tally.steps)
        metrics.update(total_flos=trainer.state.total_flos, train_loss=self._tally.mean_loss, **self._tally.counts())
        private.add_memory_metrics(metrics)
        trainer.log(metrics)
        if self._settings.load_best_model_at_end and trainer.state.best_model_checkpoint is not None:
            private.load_weights(Path(trainer.state.best_model_checkpoint))
        self._session.notify("on_train_end")
        private.finish_pushing()
        return TrainOutput(trainer.state.global_step, self._tally.mean_loss, metrics)

    def _has_more_to_do(self) -> bool:
        trainer = self._trainer
        steps_left = trainer.state.global_step < self._duration.max_steps
        return steps_left and self._position.epoch < self._duration.epochs and not trainer.control.should_training_stop

    def _epoch(self) -> None:
        saved, self._saved_rng = self._saved_rng, None
        if saved and not self._position.rows:
            set_rng_state(saved, self._session.parts.backend)
        self._session.notify("on_epoch_begin")
        steps, upcoming = self._begin_reading(saved if self._position.rows else None)
        if upcoming is None and not self._position.rows:
            self._stop_for_lack_of_rows()
        control = self._trainer.control
        while upcoming is not None and not (control.should_epoch_stop or control.should_training_stop):
            # One step is read ahead, as in the stock Trainer, whose random draws come in this order.
            self._run.before_read_ahead = rng_state()
            step, upcoming = upcoming, next(steps, None)
            self._step(self._loader.in_step(step), ends_epoch=upcoming is None)
            control = self._trainer.control
        if upcoming is None or control.should_epoch_stop:
            self._position = self._run.position = Position(self._position.epoch + 1)
        self._session.notify("on_epoch_end")
        self._log_evaluate_save()

    def _begin_reading(self, saved: RngState | None) -> tuple[Iterator[Step], Step | None]:
        """The epoch's remaining steps. In a resumed one, each random draw is made from the state it first had."""
        if saved and saved.get("epoch_start"):
            set_rng_state(saved["epoch_start"])
        self._run.epoch_start = rng_state()
        steps = self._steps.epoch(self._position.epoch, self._position.rows)
        if saved and saved.get("before_read_ahead"):
            set_rng_state(saved["before_read_ahead"])
        self._run.before_read_ahead = rng_state()
        first = next(steps, None)
        if saved:
            set_rng_state(saved, self._session.parts.backend)
        if (note := self._steps.note()) is not None:
            self._session.plan.record("training data", *note)
        return steps, first

    def _stop_for_lack_of_rows(self) -> None:
        state = self._trainer.state
        if state.global_step == 0:
            raise setup.no_steps(self._steps)
        warnings.warn(
            f"The training data gave no rows when it was read again, so training stops at step {state.global_step} "
            f"of {state.max_steps}. For more epochs, make its __iter__ start afresh.",
            stacklevel=2,
        )
        self._trainer.control.should_training_stop = True

    def _step(self, step: Step, ends_epoch: bool) -> None:
        state, position = self._trainer.state, self._position
        self._session.notify("on_step_begin")
        verdict = self._stepper.run(step)
        self._tally.add(step, verdict)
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
            is_best = private.is_new_best(private.evaluate(self._trial, self._ignore_keys), self._trial)
            if self._settings.save_only_best:
                trainer.control.should_save = is_best
                if is_best:  # transformers 4.57 forgets this one.
                    trainer.state.best_global_step = trainer.state.global_step
            self._agree_on_control()
        if trainer.control.should_save:
            private.save_checkpoint(self._trial)
            self._session.notify("on_save")
            self._agree_on_control()

    def _only_compile(self) -> None:
        """Evaluation has graphs of its own. Its results must not reach a schedule, a search or a checkpoint."""
        if self._trainer.control.should_evaluate:
            self._trainer.evaluate(ignore_keys=self._ignore_keys)
        vars(self._trainer.control).update(should_log=False, should_evaluate=False, should_save=False)

    def _agree_on_control(self) -> None:
        """A callback may ask in one process only, and the others would wait for it for ever."""
        parts, control = self._session.parts, self._trainer.control
        if parts.groups.world.size > 1:
            asked = parts.groups.world.sum_numbers([bool(getattr(control, name)) for name in _CONTROL_FLAGS])
            vars(control).update(zip(_CONTROL_FLAGS, map(bool, asked), strict=True))

    def write_checkpoint(self, trial: Any) -> None:
        self._tally.catch_up()
        self._run.weighting = self._stepper.weighting
        checkpointing.write(self._session, self._run, self._updater, trial)
