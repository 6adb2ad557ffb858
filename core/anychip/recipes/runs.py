"""What every recipe does around its Trainer: guard the output folder, and explain a failure to start."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from anychip.checkpoints import folders
from anychip.errors import AnychipError, SettingError, describe

_RESULTS = ("all_results.json", "eval_results.json", "train_results.json")


def check_output_folder(args: Any) -> None:
    folder = Path(args.output_dir)
    if not next(path for path in (folder, *folder.absolute().parents) if path.exists()).is_dir():
        raise SettingError(f"--output-dir {folder} is a file, or lies inside one. Name a folder.")
    if folder.exists() and any(folder.iterdir()) and not (args.resume_from_checkpoint or args.overwrite_output_dir):
        raise SettingError(
            f"--output-dir {folder} is not empty. Choose another, continue its run with "
            "--resume-from-checkpoint auto, or write over it with --overwrite-output-dir."
        )


class ClearEarlierRun(TrainerCallback):
    """On overwriting, removes the results and checkpoints that anychip wrote, once the new run is seen to work."""

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.overwrite_output_dir and state.global_step == 1 and state.is_world_process_zero:
            for name in _RESULTS:
                Path(args.output_dir, name).unlink(missing_ok=True)
            for checkpoint in folders.numbered(Path(args.output_dir)):
                if not folders.foreign_files(checkpoint):
                    folders.discard(checkpoint)


class _Watcher(TrainerCallback):
    stepped = False

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.stepped = True


@contextmanager
def explaining_set_up() -> Iterator[_Watcher]:
    """transformers and torch check most flags only when they use them, and each raises in its own way."""
    watcher = _Watcher()
    try:
        yield watcher
    except Exception as error:
        if watcher.stepped or isinstance(error, AnychipError):
            raise
        raise SettingError(
            f"Training could not start. {describe(error)}\nCheck the flag that this is about."
        ) from error
