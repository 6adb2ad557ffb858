"""Finds a checkpoint that is complete on every host. All ranks call each function, and fail together."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from anychip.checkpoints import history
from anychip.checkpoints.manifest import MANIFEST, DamagedError, Manifest, verify
from anychip.contracts import Collectives
from anychip.errors import AnychipError, CheckpointError, describe, warn
from anychip.layout.mesh import Mesh
from anychip.layout.together import failing_together


@dataclass(frozen=True)
class VerifiedCheckpoint:
    folder: Path
    #: `None` in a checkpoint of the stock Trainer.
    manifest: Manifest | None
    #: Later checkpoints of the same run that are damaged.
    passed_over: tuple[Path, ...] = ()


def open_checkpoint(folder: Path, mesh: Mesh, *, only_weights: bool = False) -> VerifiedCheckpoint:
    present = mesh.world.all_gather_object(folder.is_dir())
    if not all(present):
        remedy = "Copy it to every host." if any(present) else "Give the path of a checkpoint's folder."
        raise CheckpointError(f"There is no checkpoint at {folder}{' on some hosts' * any(present)}. {remedy}")
    try:
        return VerifiedCheckpoint(folder, _verify(folder, mesh, only_weights))
    except DamagedError as error:
        raise DamagedError(f"{error} Use an earlier one; `anychip checkpoints {folder.parent}` checks all.") from error


def open_newest(run_folder: Path, mesh: Mesh) -> VerifiedCheckpoint | None:
    """Open the last complete checkpoint of the run that saved last. Gives `None` if the folder has none at all."""
    lists = mesh.world.all_gather_object(history.history(run_folder))
    faults: dict[Path, DamagedError] = {}
    run = None
    for saved in reversed(max(lists, key=len)):
        # A damaged manifest does not say whose it is, but a run keeps to one folder.
        if run not in (None, saved.run) or any(saved.folder.parent != folder.parent for folder in faults):
            continue
        try:
            return VerifiedCheckpoint(saved.folder, _verify(saved.folder, mesh), tuple(faults))
        except DamagedError as fault:
            faults[saved.folder], run = fault, saved.run
            warn(f"{fault} That checkpoint is passed over.")
    if faults:
        raise DamagedError(
            f"{next(iter(faults.values()))} Its run has no complete checkpoint in {run_folder}. Restore one from a "
            "backup, or move the damaged ones away to start afresh."
        )
    return None


def _verify(folder: Path, mesh: Mesh, only_weights: bool = False) -> Manifest | None:
    def explain(error: Exception) -> Exception:
        unreadable = CheckpointError(f"Cannot read the checkpoint {folder} ({describe(error)}). Check the path.")
        return error if isinstance(error, AnychipError) else unreadable

    share = _share_of_files(folder, mesh.world)
    with failing_together(mesh.world, explain=explain):
        return verify(folder, share=share, only_weights=only_weights)


def _share_of_files(folder: Path, world: Collectives) -> slice:
    """The ranks that see the same copy of a checkpoint take turns with its files, so that each is read once."""
    copy = None
    with suppress(OSError):
        status = (folder / MANIFEST).stat()
        copy = (status.st_ino, status.st_ctime_ns)
    readers = [rank for rank, theirs in enumerate(world.all_gather_object(copy)) if theirs == copy]
    return slice(readers.index(world.rank), None, len(readers))
