"""Keeps a run's record up to date, in its folder and in MLflow, however the run ends."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from transformers import TrainerCallback

from anychip.errors import CheckpointError
from anychip.recipes import curves, output
from anychip.recipes.recipe_trainer import RecipeTrainer
from anychip.recipes.refusals import Watcher
from anychip.recipes.settings.record import Record, installed_versions
from anychip.recipes.settings.resolving import Settings, known_settings
from anychip.recipes.settings.tracking import TrackedRun


class Journal(TrainerCallback):
    """Writes the record. It touches the folder only once training has begun, so a refused run leaves no trace."""

    #: Set when it has been built, which is before the folder is taken.
    trainer: RecipeTrainer

    def __init__(self, settings: Settings, folder: Path, watcher: Watcher, *, writes: bool, resumes: bool) -> None:
        self._settings, self._folder, self._watcher, self._writes = settings, folder, watcher, writes
        self._overwrites = settings["overwrite_output_dir"] and not resumes
        self.resumed = output.earlier_record(folder) if resumes else None
        self.record = Record(versions=installed_versions(), files=list(self.resumed.files) if self.resumed else [])
        self.note_settings()
        self._tracked: TrackedRun | None = None
        self._has_folder = False

    def note_settings(self) -> None:
        self.record.settings = {name: self._settings[name] for name in known_settings()}
        self.record.sources = {name: given.source for name, given in self._settings.given.items()}

    def on_train_begin(self, *_: object, **__: object) -> None:
        if self.resumed:
            self._note_values_in_force(self.resumed)
        if not self._overwrites:
            self.take_folder()

    def _note_values_in_force(self, resumed: Record) -> None:
        record, changed, plan = self.record, self.trainer.changed_on_resume(), self.trainer.plan
        earlier = {**resumed.settings, "effective_batch_size": plan["rows per step"].value}
        for name in (name for name, kept in changed.items() if kept and name in earlier):
            record.settings[name], record.sources[name] = earlier[name], "the resumed checkpoint"
        record.changed_on_resume = sorted({*record.changed_on_resume, *(name for name in changed if not changed[name])})

    def on_step_end(self, *_: object, **__: object) -> None:
        # An earlier run is removed only once the new one is seen to work.
        self.take_folder()

    def take_folder(self) -> None:
        """Clear an earlier run out of the folder if that was asked for, and write the first record."""
        if self._has_folder or not self._writes:
            return
        if self._overwrites:
            output.clear_earlier_run(self._folder)
        self._has_folder = True
        self._write()
        if self._tracked:
            self._tracked.send_record()

    def noting_files(self) -> AbstractContextManager[None]:
        return output.noting_files(self._folder, self.record) if self._has_folder else nullcontext()

    def _write(self) -> None:
        self.record.plan = self.trainer.plan.to_dict()
        with output.writing("the record", self._folder):
            self.record.write(self._folder)

    @contextmanager
    def keeping(self, *, to_mlflow: bool) -> Iterator[None]:
        """Record how the block ends, and draw the curves."""
        if to_mlflow and self._writes:
            self._tracked = self._start_tracking()
        try:
            yield
        except BaseException as error:
            self.record.status = "failed" if isinstance(error, Exception) else "interrupted"
            with suppress(CheckpointError):  # A full disk must not hide the error that it caused.
                self._close(error)
            raise
        self.record.status = "finished"
        self._close(None)

    def _start_tracking(self) -> TrackedRun:
        settings = self._settings
        earlier = {"anychip.resumes": self.resumed, "anychip.repeats": settings.repeated}
        tags = {tag: record.mlflow_run_id for tag, record in earlier.items() if record and record.mlflow_run_id}
        name = settings["run_name"] or self._folder.absolute().name
        return TrackedRun(self.record, name, settings["mlflow_tracking_uri"], settings["mlflow_experiment"], tags)

    def _close(self, error: BaseException | None) -> None:
        if self.resumed and not self._watcher.stepped:  # The weights are still those of the earlier settings.
            for name in ("settings", "sources", "versions", "layout", "data", "changed_on_resume"):
                setattr(self.record, name, getattr(self.resumed, name))
        shown = [self._folder / name for name in (curves.FILE_NAME, "all_results.json") if self._has_folder]
        with ExitStack() as regardless:
            if tracked := self._tracked:
                regardless.callback(lambda: tracked.end([file for file in shown if file.exists()], error))
            if self._has_folder:
                regardless.callback(self._write)
                self._draw_curves()

    def _draw_curves(self) -> None:
        if (state := self.trainer.state).global_step:
            model = self._settings["model"] or "a new model"
            title = f"{self._folder.absolute().name}: {self._settings['task']} with {Path(model).name}"
            with output.writing("the curves", self._folder), self.noting_files():
                curves.save(state.log_history, title, self._folder)
