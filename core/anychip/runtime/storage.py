"""A run's folder as all its processes see it. Each function is called by all, and raises in all or in none."""

import shutil
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from anychip.checkpoints import files, folders, history
from anychip.checkpoints.lock import locked
from anychip.checkpoints.manifest import DamagedError, Entry, describe_file, verify, write_manifest
from anychip.errors import AnychipError, CheckpointError, describe, warn
from anychip.runtime.parts import Parts

T = TypeVar("T")


def _together(parts: Parts, work: Callable[[], T], explain: Callable[[Exception], AnychipError]) -> T:
    failure = cause = None
    try:
        result = work()
    except Exception as error:  # Each library that writes a file has its own error for a full disk.
        failure, cause = (error, error.__cause__) if isinstance(error, AnychipError) else (explain(error), error)
    if first := next(filter(None, parts.groups.world.all_gather_object(failure)), None):
        raise first from cause
    return result


class Storage:
    def __init__(self, parts: Parts, folder: Path) -> None:
        self.folder = folder
        self._parts = parts
        self._together(lambda: folder.mkdir(parents=True, exist_ok=True))
        #: Whether all hosts see one folder. If not, each keeps whole checkpoints of its own.
        self.shared = parts.groups.world.size == 1 or self._is_shared()
        #: Whether this process moves folders, which one does for each copy.
        self.commits = (parts.processes.rank if self.shared else parts.processes.local_rank) == 0

    def _together(self, work: Callable[[], T], what: Path | None = None) -> T:
        return _together(
            self._parts,
            work,
            lambda error: CheckpointError(
                f"Cannot write {what or self.folder} ({describe(error)}). Earlier checkpoints are untouched. "
                "Free some space or choose another folder, then resume."
            ),
        )

    def _is_shared(self) -> bool:
        world, leads = self._parts.groups.world, self._parts.processes.local_rank == 0
        mark = self.folder / f"_anychip.{uuid.uuid4().hex}"
        self._together(lambda: mark.touch() if leads else None)
        marks = [name for name in world.all_gather_object(mark.name if leads else None) if name]
        seen = set(world.all_gather_object(sum((self.folder / name).exists() for name in marks)))
        mark.unlink(missing_ok=True)
        if seen not in ({len(marks)}, {1}):
            raise CheckpointError(
                f"Only some of the processes share {self.folder}. Give a folder that all hosts share, or one that "
                "each has to itself."
            )
        return seen == {len(marks)}

    def lock(self, until: ExitStack) -> bool:
        """Take the folder, and clear up after any dead run. Returns whether the file system has locks."""

        def take() -> bool:
            has_locks = until.enter_context(locked(self.folder))
            for home in history.homes(self.folder):
                folders.tidy(home)
            return has_locks

        return self._together(lambda: not self.commits or take())

    def commit(
        self, folder: Path, record: Mapping[str, Any], own: Mapping[str, Any], write_rest: Callable[[Path], None]
    ) -> None:
        """Write a checkpoint. `own` is what this process saves, by file name; `write_rest` may communicate."""
        staging, world = folders.staging_path(folder), self._parts.groups.world

        def stage() -> None:
            if self.commits:
                shutil.rmtree(staging, ignore_errors=True)
                staging.mkdir(parents=True)

        def write() -> dict[str, Entry]:
            with ThreadPoolExecutor(1) as pool:
                written = pool.submit(files.save_all, own, staging)
                write_rest(staging)
                return {**(_seal(staging, taken) if self.commits else {}), **written.result()}

        def publish() -> None:
            if self.commits:
                write_manifest(staging, {**record, "saved_at": history.next_time(self.folder)}, entries)
                folders.publish(folder)

        try:
            self._together(stage, folder)
            taken = {name for names in world.all_gather_object(list(own)) for name in names}
            entries = self._together(write, folder)
            if self.shared:
                entries = {name: entry for each in world.all_gather_object(entries) for name, entry in each.items()}
            self._together(publish, folder)
        finally:
            if self.commits:
                shutil.rmtree(staging, ignore_errors=True)

    def rotate(self, run: str | None, limit: int, protected: set[Path]) -> None:
        self._together(lambda: history.rotate(self.folder, run, limit, protected) if self.commits else None)


def _seal(staging: Path, taken: set[str]) -> dict[str, Entry]:
    entries = {}
    for path in sorted(filter(Path.is_file, staging.rglob("*"))):
        if (name := path.relative_to(staging).as_posix()) not in taken:
            entries[name] = describe_file(path)
            folders.flush(path)
    return entries


@dataclass(frozen=True)
class Opened:
    """A checkpoint that is whole."""

    folder: Path
    manifest: dict[str, Any] | None
    #: Later ones that are not.
    passed_over: tuple[Path, ...] = ()


def _verify(parts: Parts, folder: Path, only_weights: bool = False) -> dict[str, Any] | None:
    return _together(
        parts,
        lambda: verify(folder, checksums=parts.processes.local_rank == 0, only_weights=only_weights),
        lambda error: CheckpointError(f"Cannot read the checkpoint {folder} ({describe(error)}). Check the path."),
    )


def open_checkpoint(parts: Parts, folder: Path, *, only_weights: bool = False) -> Opened:
    present = parts.groups.world.all_gather_object(folder.is_dir())
    if not all(present):
        remedy = "Copy it to every host." if any(present) else "Give the path of a checkpoint's folder."
        raise CheckpointError(f"There is no checkpoint at {folder}{' on some hosts' * any(present)}. {remedy}")
    try:
        return Opened(folder, _verify(parts, folder, only_weights))
    except DamagedError as error:
        raise DamagedError(f"{error} Use an earlier one; `anychip checkpoints {folder.parent}` checks all.") from error


def open_newest(parts: Parts, run_folder: Path) -> Opened | None:
    """The last whole checkpoint of the run that saved last, or `None` if the folder has no checkpoint at all."""
    lists = parts.groups.world.all_gather_object(history.history(run_folder))
    faults: dict[Path, DamagedError] = {}
    run = None
    for saved in reversed(max(lists, key=len)):
        # A damaged manifest does not say whose it is, but a run keeps to one folder.
        if run not in (None, saved.run) or any(saved.folder.parent != folder.parent for folder in faults):
            continue
        try:
            return Opened(saved.folder, _verify(parts, saved.folder), tuple(faults))
        except DamagedError as fault:
            faults[saved.folder], run = fault, saved.run
            warn(f"{fault} That checkpoint is passed over.")
    if faults:
        raise DamagedError(
            f"{next(iter(faults.values()))} Its run has no whole checkpoint in {run_folder}. Restore one from a "
            "backup, or move the damaged ones away to start afresh."
        )
    return None
