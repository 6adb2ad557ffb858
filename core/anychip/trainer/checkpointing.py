"""Where a Trainer's checkpoints go, and what goes into one."""

import dataclasses
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from transformers import TrainerState
from transformers.trainer_callback import ExportableState

from anychip.attributes import replaced
from anychip.checkpoints import history
from anychip.checkpoints.manifest import TRAINER_STATE
from anychip.errors import warn
from anychip.runtime.storage import Storage
from anychip.runtime.training_state import own_training_state, require_finite_weights, trained_beside_adapters
from anychip.runtime.updater import Updater
from anychip.trainer.resuming import Resume
from anychip.trainer.run_record import Run
from anychip.trainer.session import Session


class Checkpoints:
    def __init__(self, session: Session, trial: Any, cleanup: ExitStack) -> None:
        self._session, self._cleanup = session, cleanup
        self.run_folder = session.private.run_folder(trial)
        self._storage: Storage | None = None
        #: The run's folder or, if another run's checkpoints are in the way, one inside it.
        self._home: Path | None = None
        self._resume: Resume | None = None
        #: The newest that this run has written.
        self.last: Path | None = None

    def take_folder(self) -> Storage:
        """A run that is not set to save does this only if it comes to save after all."""
        if self._storage is None:
            plan, storage = self._session.plan, Storage(self._session.parts, self.run_folder)
            if not storage.lock(self._cleanup):
                plan.record("folder lock", "none", "the file system has no locks, so keep other runs out yourself")
            if not storage.shared:
                plan.record("checkpoints", "on each host", f"the hosts do not share {self.run_folder}")
            self._session.trainer.args.save_on_each_node = not storage.shared
            self._storage = storage
        return self._storage

    def begin(self, run: Run, resume: Resume | None) -> None:
        self._resume = resume
        if self._storage is not None:
            self._choose_home(run)

    def _choose_home(self, run: Run) -> Path:
        session, resume, state = self._session, self._resume, self._session.trainer.state
        homes = {path.resolve(): path for path in history.homes(self.run_folder)}
        wanted = home = homes.get(resume.folder.resolve().parent, self.run_folder) if resume else self.run_folder
        if not session.settings().overwrite:
            steps = range(state.global_step + bool(resume), state.max_steps + 1)
            home = history.free_home(self.run_folder, wanted, steps, run.run, resume.passed_over if resume else ())
        self._home = home = max(session.parts.groups.world.all_gather_object(home))
        if home != wanted:
            session.plan.record("checkpoint folder", str(home), f"{wanted} holds another run's, which are kept")
            warn(
                f"{wanted} holds another run's checkpoints, so this run's go to {home}. To go on with that run, pass "
                "resume_from_checkpoint='auto'; to replace it, set overwrite_output_dir=True."
            )
        return home

    def write(self, run: Run, updater: Updater, data_rng: Mapping[str, Any]) -> None:
        """All processes call this."""
        session, trainer, settings = self._session, self._session.trainer, self._session.settings()
        storage = self.take_folder()
        folder = (self._home or self._choose_home(run)) / f"checkpoint-{trainer.state.global_step}"
        require_finite_weights(session.parts, session.placed())
        trainer.store_flos()
        self._note_best(trainer.state, folder, run)
        callbacks = TrainerState(stateful_callbacks=stateful_callbacks(trainer)).stateful_callbacks
        trainer.state.stateful_callbacks = callbacks
        # A run that is stopped saves in order to go on.
        run.weights_only = settings.save_only_model and not session.stop.agreed

        def write_rest(staging: Path) -> None:
            session.private.save_model_for_checkpoint(staging)
            if storage.commits:
                trainer.state.save_to_json(str(staging / TRAINER_STATE))

        scheduler = trainer.lr_scheduler
        own = {} if run.weights_only else own_training_state(session.parts, storage, updater, scheduler, data_rng)
        own.update(trained_beside_adapters(storage, session.placed()))
        storage.commit(folder, dataclasses.asdict(run), own, write_rest)
        self.last = folder
        if settings.push_to_hub:
            session.private.push_checkpoint(folder)
        if (limit := settings.save_total_limit or 0) > 0:
            protected = {folder, Path(trainer.state.best_model_checkpoint or folder)}
            storage.rotate(None if settings.overwrite else run.run, limit, protected)

    def announce(self) -> None:
        """Callbacks find the checkpoint by `output_dir` and the step."""
        moved = {} if self._home in (None, self.run_folder) else {"output_dir": str(self._home)}
        with replaced(self._session.trainer.args, **moved):
            self._session.notify("on_save")

    def _note_best(self, state: Any, folder: Path, run: Run) -> None:
        own = [saved.folder for saved in history.history(self.run_folder) if saved.run == run.run]
        for path in (*own, folder):
            if path.name == f"checkpoint-{state.best_global_step}":
                state.best_model_checkpoint = str(path)


def stateful_callbacks(trainer: Any) -> list[Any]:
    return [
        each for each in (*trainer.callback_handler.callbacks, trainer.control) if isinstance(each, ExportableState)
    ]
