"""Where a Trainer's checkpoints go, and what goes into one."""

import dataclasses
from concurrent.futures import Future, wait
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from transformers import TrainerState
from transformers.trainer_callback import ExportableState

from anychip.attributes import replaced
from anychip.checkpoints import history
from anychip.checkpoints.folders import step_of
from anychip.checkpoints.manifest import TRAINER_STATE
from anychip.checkpoints.parts import WriteQueue
from anychip.checkpoints.snapshot import SnapshotMemory
from anychip.checkpoints.training_state import TrainingState
from anychip.checkpoints.writer import CheckpointWriter
from anychip.errors import warn
from anychip.trainer.binding import ArgumentBinding, saving_arguments
from anychip.trainer.compat.base_trainer import BaseTrainer, acts_after, notify
from anychip.trainer.compat.private_calls import PrivateCalls
from anychip.trainer.model_saving import OpenCheckpoint
from anychip.trainer.resuming import Resume
from anychip.trainer.run_record import RunRecord


class TrainerCheckpoints:
    def __init__(self, trainer: BaseTrainer, binding: ArgumentBinding, run_folder: Path, until: ExitStack) -> None:
        self._trainer, self._binding, self._until = trainer, binding, until
        self._mesh, self._plan = binding.engine.mesh, binding.plan
        self.run_folder = run_folder
        self._writer: CheckpointWriter | None = None
        #: The run's folder or, if another run's checkpoints are in the way, one inside it.
        self._home: Path | None = None
        #: The newest that this run has written.
        self.last: Path | None = None
        #: Set while the model is saved into a checkpoint.
        self.open: OpenCheckpoint | None = None
        #: The save that is going on in the background.
        self._unfinished: Future[None] | None = None
        self._snapshots = SnapshotMemory()
        until.callback(self._snapshots.clear)
        self._in_background = binding.engine.request.async_save
        if self._in_background and acts_after(trainer, "_save_checkpoint"):
            self._in_background = False
            warn(
                f"async_save is off, since {type(trainer).__name__}._save_checkpoint may use the checkpoint as soon "
                "as the inherited method returns. Move that work to a callback's on_save."
            )

    def take_folder(self) -> CheckpointWriter:
        """Lock the run's folder. A run that is not set to save does this only if it comes to save after all."""
        if self._writer is None:
            writer = CheckpointWriter(self.run_folder, self._mesh)
            if not writer.lock(self._until):
                self._plan.record(
                    "folder lock", "none", "the file system has no locks, so keep other runs out yourself"
                )
            if not writer.is_shared:
                self._plan.record("checkpoints", "on each host", f"the hosts do not share {self.run_folder}")
            self._trainer.args.save_on_each_node = not writer.is_shared
            self._writer = writer
        return self._writer

    def begin(self, record: RunRecord, state: TrainingState, resume: Resume | None) -> None:
        self._record, self._state, self._resume = record, state, resume
        if self._writer is not None:
            self._choose_home()

    def home(self) -> Path:
        """The folder that holds this run's checkpoints. All ranks call this."""
        self.take_folder()
        return self._home or self._choose_home()

    def _choose_home(self) -> Path:
        resume, state = self._resume, self._trainer.state
        homes = {path.resolve(): path for path in history.homes(self.run_folder)}
        wanted = home = homes.get(resume.folder.resolve().parent, self.run_folder) if resume else self.run_folder
        if not self._binding.settings().overwrite:
            steps = range(state.global_step + bool(resume), state.max_steps + 1)
            damaged = resume.passed_over if resume else ()
            home = history.free_home(self.run_folder, wanted, steps, self._record.run, damaged)
        self._home = home = max(self._mesh.world.all_gather_object(home))
        if home != wanted:
            self._plan.record("checkpoint folder", str(home), f"{wanted} holds another run's, which are kept")
            warn(
                f"{wanted} holds another run's checkpoints, so this run's go to {home}. To go on with that run, pass "
                "resume_from_checkpoint='auto'; to replace it, set overwrite_output_dir=True."
            )
        return home

    def write(self) -> None:
        """All ranks call this."""
        self.catch_up(waiting=True)
        trainer, record, writer = self._trainer, self._record, self.take_folder()
        folder = self.home() / f"checkpoint-{trainer.state.global_step}"
        trainer.store_flos()
        self._note_best(trainer.state, folder)
        trainer.state.stateful_callbacks = TrainerState(
            stateful_callbacks=stateful_callbacks(trainer)
        ).stateful_callbacks

        def write_extra_state(staging: Path) -> None:
            if not record.weights_only:
                PrivateCalls(trainer).save_extra_state(staging)

        def write_model(staging: Path, queue: WriteQueue) -> None:
            with replaced(self, open=OpenCheckpoint(queue, writer.writers)):
                PrivateCalls(trainer).save_model_for_checkpoint(staging)
            if writer.commits:
                trainer.state.save_to_json(str(staging / TRAINER_STATE))

        # A callback may have replaced either.
        optimizer = self._binding.engine.placed_optimizer(trainer.optimizer, self._state.model)
        state = dataclasses.replace(self._state, optimizer=optimizer, scheduler=trainer.lr_scheduler)
        self._unfinished = writer.write(
            folder,
            state,
            dataclasses.asdict(record),
            write_model,
            write_first=write_extra_state,
            weights_only=record.weights_only,
            snapshots=self._snapshots if self._in_background else None,
        )
        self.last = folder
        if self._unfinished is None:
            self._push_and_rotate(folder)
        else:  # The folder's lock must outlast the writing, even if training fails.
            self._until.callback(wait, [self._unfinished])

    @property
    def is_unfinished(self) -> bool:
        return self._unfinished is not None

    def catch_up(self, *, waiting: bool) -> None:
        """If a save in the background is over, do what follows a save, or raise its error. All ranks call this."""
        outcome, folder, self._unfinished = self._unfinished, self.last, None
        if outcome is None or folder is None:
            return
        if not self.take_folder().has_completed(folder, outcome, waiting=waiting):
            self._unfinished = outcome
            return
        was_due = self._trainer.control.should_save  # Announcing a save clears that.
        with replaced(self._trainer.state, global_step=step_of(folder)):
            self._push_and_rotate(folder)
            self.announce()
        self._trainer.control.should_save |= was_due

    def _push_and_rotate(self, folder: Path) -> None:
        trainer, record, settings, writer = self._trainer, self._record, self._binding.settings(), self.take_folder()
        if settings.push_to_hub:
            with saving_arguments(trainer):
                PrivateCalls(trainer).push_checkpoint(folder)
        if (limit := settings.save_total_limit or 0) > 0:
            protected = {folder, Path(trainer.state.best_model_checkpoint or folder)}
            writer.rotate(None if settings.overwrite else record.run, limit, protected)

    def announce(self) -> None:
        """Tell the callbacks, which find the checkpoint by `output_dir` and the step."""
        moved = {} if self._home in (None, self.run_folder) else {"output_dir": str(self._home)}
        with replaced(self._trainer.args, **moved):
            notify(self._trainer, "on_save")

    def _note_best(self, state: TrainerState, folder: Path) -> None:
        own = [saved.folder for saved in history.history(self.run_folder) if saved.run == self._record.run]
        for path in (*own, folder):
            if path.name == f"checkpoint-{state.best_global_step}":
                state.best_model_checkpoint = str(path)


def stateful_callbacks(trainer: BaseTrainer) -> list[Any]:
    everyone = (*trainer.callback_handler.callbacks, trainer.control)
    return [each for each in everyone if isinstance(each, ExportableState)]
