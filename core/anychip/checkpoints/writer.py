"""Writes checkpoints into a run's folder: snapshot, write, publish. All ranks call each method, and fail together."""

import json
import shutil
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path

from anychip.checkpoints import background, files, folders, history
from anychip.checkpoints.files import Contents
from anychip.checkpoints.lock import locked
from anychip.checkpoints.manifest import BESIDE_ADAPTER, describe_file, write_manifest
from anychip.checkpoints.parts import Entries, WriteQueue
from anychip.checkpoints.snapshot import SnapshotMemory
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

    @property
    def writers(self) -> Sequence[int]:
        """The ranks that may write into this rank's copy of the folder."""
        return range(self._world.size) if self.is_shared else [self._world.rank] * self.commits

    def write(
        self,
        folder: Path,
        state: TrainingState,
        record: Mapping[str, object],
        write_model: Callable[[Path, WriteQueue], None],
        *,
        write_first: Callable[[Path], None] = lambda folder: None,
        weights_only: bool = False,
        snapshots: SnapshotMemory | None = None,
        after_commit: Callable[[], None] = lambda: None,
    ) -> Future[None] | None:
        """Write a checkpoint, with `record` in its manifest.

        With `snapshots` it is written in the background, and its outcome is for `has_completed`.
        `write_model` and `write_first` are given the folder, and may communicate. The state's files replace any of
        the same name that `write_first` has left. `after_commit` runs on a rank that has published the folder.
        """
        self._require_finite(state)
        staging, queue = folders.staging_path(folder), WriteQueue(snapshots)
        # As it is now, since training may go on.
        commit = partial(self._commit, folder, json.loads(json.dumps(record)), queue, after_commit)
        with ExitStack() as cleanup:
            cleanup.callback(self._discard, staging)
            cleanup.callback(queue.wait)
            with self._together(folder):
                if self.commits:
                    self._discard(staging)
                    staging.mkdir(parents=True)
            with self._together(folder):
                write_first(staging)
            for name, contents in self._own_files(state, weights_only):
                queue.add(partial(_write_file, staging / name), contents)
            with self._together(folder):
                write_model(staging, queue)
            if queue.in_background:
                cleanup.pop_all()
                return queue.then(partial(self._complete, staging, queue, commit))
            with self._together(folder):
                entries = queue.entries()
            everyone = self._world.all_gather_object(entries) if self.is_shared else [entries]
            with self._together(folder):
                if self.commits:
                    commit({name: each[name] for each in everyone for name in each})
        return None

    def _require_finite(self, state: TrainingState) -> None:
        with failing_together(self._world):
            by_design = state.optimizer.spoilt.by_design if state.optimizer else ()
            if spoilt := [name for name in state.model.non_finite_tensors() if name not in by_design]:
                raise CheckpointError(
                    f"The tensor {spoilt[0]!r} is not finite, so no checkpoint is written. Resume from the last one "
                    "in fp32, or start a new run from its weights with a lower learning rate."
                )

    def _own_files(self, state: TrainingState, weights_only: bool) -> Iterator[tuple[str, Contents]]:
        if not weights_only:
            yield from state.files(commits=self.commits, shared_folder=self.is_shared)
        if beside := trained_beside_adapters(state.model, keep=self.commits):
            yield BESIDE_ADAPTER, beside

    def _complete(self, staging: Path, queue: WriteQueue, commit: Callable[[Entries], None]) -> None:
        """The end of a save in the background, which calls no collective."""
        rank = self._world.rank
        if self.commits:
            try:
                theirs = background.reported_entries(staging, [each for each in self.writers if each != rank])
                commit(theirs | queue.entries())
            finally:
                self._discard(staging)
            return
        if self.is_shared:
            background.report(staging, rank, queue)
        # A launcher may end the committing rank as soon as this one exits.
        background.wait_until(staging, lambda: not staging.exists())

    def _commit(
        self, folder: Path, record: Mapping[str, object], queue: WriteQueue, after: Callable[[], None], entries: Entries
    ) -> None:
        staging = folders.staging_path(folder)
        for touch in queue.last_touches:
            touch()
        entries = _seal(staging, entries) | entries
        write_manifest(staging, {**record, "saved_at": history.next_time(self.run_folder)}, entries)
        folders.keep_foreign_files(folder)
        folders.publish(folder)
        after()

    def _discard(self, staging: Path) -> None:
        if self.commits:
            shutil.rmtree(staging, ignore_errors=True)

    def has_completed(self, folder: Path, outcome: Future[None], *, waiting: bool) -> bool:
        """Whether a save in the background is over on all ranks. If it has failed, this raises."""
        if not waiting and self._world.sum_numbers([not outcome.done()])[0]:
            return False
        with self._together(folder):
            outcome.result()
        return True

    def rotate(self, run: str | None, limit: int, protected: set[Path]) -> None:
        with self._together(self.run_folder):
            if self.commits:
                history.rotate(self.run_folder, run, limit, protected)


def _write_file(file: Path, contents: Contents) -> Entries:
    return files.save_all({file.name: contents}, file.parent)


def _seal(staging: Path, checksummed: Collection[str]) -> Entries:
    """Checksum and flush the files that other libraries wrote."""
    entries = {}
    for path in sorted(filter(Path.is_file, staging.rglob("*"))):
        if (name := path.relative_to(staging).as_posix()) not in checksummed:
            entries[name] = describe_file(path)
            folders.flush(path)
    return entries
