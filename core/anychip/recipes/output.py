"""Chooses the output folder, guards it, and keeps track of what anychip wrote there."""

import itertools
import os
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from anychip.checkpoints import folders, history
from anychip.checkpoints.lock import LOCK, locked
from anychip.errors import AnychipError, CheckpointError, SettingError, describe
from anychip.recipes.remedies import is_out_of_memory
from anychip.recipes.saved_adapter import ADAPTER
from anychip.recipes.settings.job import flag
from anychip.recipes.settings.record import FILE_NAME, Record, read_record
from anychip.recipes.settings.resolving import Settings

# The Trainer locks the folder itself, and only while it trains. So the command's lock lies one level down.
_CLAIM = "_anychip.command"
_WILL_BE_WRITTEN = re.compile(
    r"(config|generation_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|trainer_state)\.json"
    r"|(all|train|eval)_results\.json|(vocab|merges)\.txt|model.*\.safetensors|chat_template\.jinja|curves\.png"
    rf"|training_args\.bin|{ADAPTER}/.*"
)


def wanted_checkpoint(settings: Settings) -> Path | bool:
    """Return a checkpoint's path, or whether to resume from the newest."""
    wanted = str(settings["resume_from_checkpoint"])
    if wanted.lower() in ("none", "false", "true", "auto"):
        return wanted.lower() in ("true", "auto")
    return Path(wanted).expanduser()


def choose_folder(settings: Settings) -> Path:
    """Return the folder that was asked for, that of the run to resume, or a new dated one."""
    if settings["output_dir"]:
        return Path(settings["output_dir"]).expanduser()
    if isinstance(checkpoint := wanted_checkpoint(settings), Path):
        return history.run_folder_of(checkpoint)
    if checkpoint:
        if settings.from_run is None or not (run := Path(settings.from_run).expanduser()).exists():
            raise SettingError("--resume-from-checkpoint needs the run's folder. Give --output-dir or --from-run.")
        return run if run.is_dir() else run.parent
    label = re.sub(r"[^\w.-]+", "-", Path(settings["run_name"] or settings["model"] or settings["task"]).name)[:60]
    stem = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{label}"
    for number in itertools.count(1):
        folder = Path("runs", stem if number == 1 else f"{stem}-{number}")
        # Making it is what keeps two runs of the same second apart.
        with suppress(FileExistsError):
            if not settings["dry_run"]:
                _require_folder(folder)
                folder.mkdir(parents=True)
            break
    return folder


def _require_folder(folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise SettingError(f"--output-dir {folder} is a file, or lies inside one. Name a folder.")
    if not os.access(nearest, os.W_OK):
        raise SettingError(f"{nearest} cannot be written to. Give another --output-dir.")


@contextmanager
def claimed(folder: Path, *, is_ours: bool) -> Iterator[None]:
    """Keep other commands out from the first check to the last file. Folders made for it go if they stay empty."""
    _require_folder(folder)
    claim = folder / _CLAIM
    made = [claim, *[folder] * is_ours, *(path for path in claim.parents if not path.exists())]
    try:
        with ExitStack() as stack:
            try:
                claim.mkdir(parents=True, exist_ok=True)
                stack.enter_context(locked(claim, shown_as=folder))
            except CheckpointError as error:
                raise SettingError(str(error)) from None
            except OSError as error:
                raise SettingError(f"Cannot write {folder} ({describe(error)}). Give another --output-dir.") from error
            yield
    finally:
        for path in made:
            with suppress(OSError):
                path.rmdir()


def checkpoints_in(folder: Path) -> list[Path]:
    return [saved.folder for saved in history.history(folder)]


def continues_run(folder: Path, settings: Settings) -> bool:
    """Tell whether the checkpoint to resume is one of this folder's."""
    if isinstance(wanted := wanted_checkpoint(settings), Path):
        return wanted.parent.resolve() in map(Path.resolve, history.homes(folder))
    return wanted and bool(checkpoints_in(folder))


def earlier_record(folder: Path) -> Record | None:
    try:
        return read_record(folder)
    except SettingError:  # A damaged record must not stand in the way of resuming.
        return None


def check_folder(folder: Path, settings: Settings) -> None:
    """Refuse a folder in which the run would replace files that it may not."""
    _require_folder(folder)
    if settings["eval_only"] and wanted_checkpoint(settings):
        raise SettingError("--eval-only resumes nothing. Give the checkpoint as --model.")
    if all(path.name in (_CLAIM, LOCK) for path in folder.glob("*")):
        return
    earlier, resumes = earlier_record(folder), wanted_checkpoint(settings) is True
    # With no checkpoint there, only a run that was cut short before its first may start again.
    unfinished = earlier is not None and earlier.status != "finished"
    if continues_run(folder, settings) or (resumes and unfinished):
        return
    if not settings["overwrite_output_dir"]:
        resuming = "continue its run with --resume-from-checkpoint auto, " if checkpoints_in(folder) else ""
        raise SettingError(
            f"--output-dir {folder} is not empty{', and has no checkpoint to resume' if resumes else ''}. "
            f"Choose another, {resuming}or write over it with --overwrite-output-dir."
        )
    if settings["eval_only"] and earlier is not None and not earlier.settings.get("eval_only"):
        raise SettingError(f"{folder} holds a trained model, which overwriting would delete. Choose another folder.")
    for name in ("model", "base_model", "tokenizer"):
        source = Path(settings[name] or "/").resolve()
        if source in map(Path.resolve, (folder, folder / ADAPTER, *checkpoints_in(folder))):
            raise SettingError(
                f"Overwriting {folder} would delete the {flag(name)} itself. Choose another --output-dir."
            )
    theirs = sorted(_contents(folder).keys() - set(earlier.files if earlier else ()))
    in_the_way = [folder / name for name in theirs if _WILL_BE_WRITTEN.fullmatch(name)]
    in_the_way += [saved / name for saved in checkpoints_in(folder) for name in folders.foreign_files(saved)]
    if in_the_way:
        raise SettingError(f"{in_the_way[0]} is not anychip's, and would be replaced. Move it, or choose another.")


def clear_earlier_run(folder: Path) -> None:
    """Remove the files that the folder's record lists, and the checkpoints that hold nothing else."""
    earlier = earlier_record(folder)
    for name in _contents(folder).keys() & set(earlier.files if earlier else ()):
        (folder / name).unlink()
    for checkpoint in checkpoints_in(folder):
        if not folders.foreign_files(checkpoint):
            folders.discard(checkpoint)
    for emptied in (folder / ADAPTER, *history.homes(folder)[1:]):
        with suppress(OSError):
            emptied.rmdir()


def _contents(folder: Path) -> dict[str, tuple[int, int]]:
    files = [path for path in (*folder.glob("*"), *folder.glob(f"{ADAPTER}/*")) if path.is_file()]
    return {path.relative_to(folder).as_posix(): (path.stat().st_mtime_ns, path.stat().st_size) for path in files}


@contextmanager
def writing(what: str, folder: Path) -> Iterator[None]:
    """Explain a failure to write. Each library has its own error for a full disk."""
    try:
        yield
    except AnychipError:
        raise
    except Exception as error:
        has_checkpoint = checkpoints_in(folder)
        again = (
            "run again with --resume-from-checkpoint auto" if has_checkpoint else "run again: there is no checkpoint"
        )
        remedy = "If the disk is full, free some space."
        if is_out_of_memory(error):
            remedy = "Memory ran out, so free some."
        elif isinstance(error, PermissionError):
            remedy = "Get permission to write there."
        raise CheckpointError(f"Cannot save {what} in {folder} ({describe(error)}). {remedy} Then {again}.") from error


@contextmanager
def noting_files(folder: Path, record: Record) -> Iterator[None]:
    """List in the record what is written meanwhile, since a tokenizer names its own files."""
    before = _contents(folder)
    try:
        yield
    finally:
        written = {name for name, state in _contents(folder).items() if before.get(name) != state}
        # A log that the user's shell writes here changes too.
        ours = {name for name in written if _WILL_BE_WRITTEN.fullmatch(name) or name not in before}
        record.files = sorted({*record.files, *ours} - {FILE_NAME})
