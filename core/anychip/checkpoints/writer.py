"""Writes checkpoints into a run's folder: snapshot, write, publish. All ranks call each method, and fail together."""

import shutil
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

from anychip.checkpoints import files, folders, history
from anychip.checkpoints.files import Contents
from anychip.checkpoints.lock import locked
from anychip.checkpoints.manifest import BESIDE_ADAPTER, FileEntry, describe_file, write_manifest
from anychip.checkpoints.training_state import TrainingState
from anychip.checkpoints.weights import trained_beside_adapters
from anychip.errors import AnychipError, CheckpointError, describe
from anychip.layout.mesh import Mesh
from anychip.layout.together import failing_together


class CheckpointWriter:
    def __init__(self, run_folder: Path, mesh: Mesh) -> None:
        self.run_folder = run_folder
        self._world = mesh.world
        with self._together(run_folder):
            run_folder.mkdir(parents=True, exist_ok=True)
        leads_host = mesh.processes.local_rank == 0
        #: Whether all hosts see one folder. If not, each keeps complete checkpoints of its own.
        self.is_shared = mesh.world.size == 1 or self._all_hosts_see_the_folder(leads_host)
        #: Whether this rank writes the weights and moves folders, which one rank does for each copy.
        self.commits = mesh.processes.rank == 0 if self.is_shared else leads_host

    def _together(self, path: Path) -> AbstractContextManager[None]:
        def explain(error: Exception) -> Exception:
            # Each library that writes a file has its own error for a full disk.
            advice = "Earlier checkpoints are untouched. Free some space or choose another folder, then resume."
            unwritable = CheckpointError(f"Cannot write {path} ({describe(error)}). {advice}")
            return error if isinstance(error, AnychipError) else unwritable

        return failing_together(self._world, explain=explain)

    def _all_hosts_see_the_folder(self, leads_host: bool) -> bool:
        mark = self.run_folder / f"_anychip.{uuid.uuid4().hex}"
        with self._together(self.run_folder):
            if leads_host:
                mark.touch()
        marks = [name for name in self._world.all_gather_object(mark.name if leads_host else None) if name]
        seen = set(self._world.all_gather_object(sum((self.run_folder / name).exists() for name in marks)))
        mark.unlink(missing_ok=True)
        if seen not in ({len(marks)}, {1}):
            raise CheckpointError(
                f"Only some of the ranks share {self.run_folder}. Give a folder that all hosts share, or one that "
                "each has to itself."
            )
        return seen == {len(marks)}

    def lock(self, until: ExitStack) -> bool:
        """Take the folder, and clear up after any dead run. Returns whether the file system has locks."""
        with self._together(self.run_folder):
            has_locks = not self.commits or until.enter_context(locked(self.run_folder))
            for home in history.homes(self.run_folder) if self.commits else ():
                folders.tidy(home)
        return has_locks

    def write(
        self,
        folder: Path,
        state: TrainingState,
        record: Mapping[str, object],
        write_model: Callable[[Path], None],
        *,
        write_first: Callable[[Path], None] = lambda folder: None,
        weights_only: bool = False,
    ) -> None:
        """Write a checkpoint, with `record` in its manifest.

        `write_model` and `write_first` are given the folder, and may communicate. The state's files replace any of
        the same name that `write_first` has left.
        """
        with failing_together(self._world):
            by_design = state.optimizer.spoilt.by_design if state.optimizer else ()
            if spoilt := [name for name in state.model.non_finite_tensors() if name not in by_design]:
                raise CheckpointError(
                    f"The tensor {spoilt[0]!r} is not finite, so no checkpoint is written. Resume from the last one "
                    "in fp32, or start a new run from its weights with a lower learning rate."
                )
        own = {} if weights_only else state.snapshot(commits=self.commits, shared_folder=self.is_shared)
        if beside := trained_beside_adapters(state.model, keep=self.commits):
            own[BESIDE_ADAPTER] = beside
        staging = folders.staging_path(folder)
        try:
            with self._together(folder):
                if self.commits:
                    shutil.rmtree(staging, ignore_errors=True)
                    staging.mkdir(parents=True)
            with self._together(folder):
                write_first(staging)
            entries = self._stage(folder, own, write_model)
            with self._together(folder):
                if self.commits:
                    write_manifest(staging, {**record, "saved_at": history.next_time(self.run_folder)}, entries)
                    folders.keep_foreign_files(folder)
                    folders.publish(folder)
        finally:
            if self.commits:
                shutil.rmtree(staging, ignore_errors=True)

    def _stage(
        self, folder: Path, own: Mapping[str, Contents], write_model: Callable[[Path], None]
    ) -> dict[str, FileEntry]:
        """Write all files under the folder's staging name. Returns their sizes and checksums."""
        staging = folders.staging_path(folder)
        checksummed = {name for names in self._world.all_gather_object(list(own)) for name in names}
        with self._together(folder), ThreadPoolExecutor(1) as pool:
            written = pool.submit(files.save_all, own, staging)
            write_model(staging)
            entries = (_seal(staging, checksummed) if self.commits else {}) | written.result()
        everyone = self._world.all_gather_object(entries) if self.is_shared else [entries]
        return {name: entry for theirs in everyone for name, entry in theirs.items()}

    def rotate(self, run: str | None, limit: int, protected: set[Path]) -> None:
        with self._together(self.run_folder):
            if self.commits:
                history.rotate(self.run_folder, run, limit, protected)


def _seal(staging: Path, checksummed: set[str]) -> dict[str, FileEntry]:
    """Checksum and flush the files that other libraries wrote."""
    entries = {}
    for path in sorted(filter(Path.is_file, staging.rglob("*"))):
        if (name := path.relative_to(staging).as_posix()) not in checksummed:
            entries[name] = describe_file(path)
            folders.flush(path)
    return entries
