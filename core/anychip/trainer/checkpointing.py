"""The Trainer's checkpoints: which to resume, what goes into one, and what comes back out."""

import dataclasses
import json
import uuid
import warnings
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import TrainerState
from transformers.trainer_callback import ExportableState

from anychip.checkpoints import folders
from anychip.errors import CheckpointError, describe
from anychip.parity import Weighting
from anychip.randomness import RngState
from anychip.runtime.training_state import (
    gather_training_state,
    load_training_state,
    open_checkpoint,
    write_training_state,
)
from anychip.runtime.updater import Updater
from anychip.trainer.session import Session

TRAINER_STATE = "trainer_state.json"


@dataclass
class Position:
    """How far the data has been trained on."""

    epoch: int = 0
    #: Within that epoch.
    steps: int = 0
    rows: int = 0


@dataclass
class Run:
    """What the manifest records of a run, and the generators' states that its data depends on."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    step_rows: int | None = None
    #: `None` after a checkpoint of the stock Trainer, until it is worked out from the step.
    position: Position | None = field(default_factory=Position)
    weighting: Weighting | None = None
    #: Before the epoch's order was drawn, and before the step after the current one was loaded.
    epoch_start: RngState | None = None
    before_read_ahead: RngState | None = None


@dataclass(frozen=True)
class Resume:
    folder: Path
    run: Run
    weights_only: bool


def find_resume(session: Session, wanted: Any) -> Resume | None:
    """`wanted` is a path, true for the newest checkpoint, or "auto" for the newest if there is one."""
    folder = session.parts.groups.world.broadcast_object(_folder_for(session, wanted))
    if folder is None:
        return None
    if isinstance(folder, CheckpointError):
        raise folder
    manifest = open_checkpoint(session.parts, folder)
    if not (folder / TRAINER_STATE).exists():
        newest = "".join(f" Did you mean {path}?" for path in folders.numbered(folder)[-1:])
        raise CheckpointError(
            f"{folder} is not a Trainer's checkpoint: it has no {TRAINER_STATE}.{newest} "
            "To start from its weights, load them with from_pretrained."
        )
    if manifest is None:
        return Resume(folder, Run(position=None), session.settings().save_only_model)
    weighting = manifest["weighting"] and Weighting(**manifest["weighting"])
    run = Run(manifest["run"], manifest["step_rows"], Position(**manifest["position"]), weighting)
    return Resume(folder, run, manifest["weights_only"])


def _folder_for(session: Session, wanted: Any) -> Path | CheckpointError | None:
    word = str(wanted).lower()
    if word in ("none", "false", ""):
        return None
    if word not in ("true", "auto"):
        return Path(wanted).expanduser()
    run_folder = session.private.run_folder(None)
    if found := folders.numbered(run_folder):
        return found[-1]
    if word == "auto":
        session.plan.record("resume", "no", f"there is no checkpoint in {run_folder} yet")
        return None
    return CheckpointError(
        f"There is no checkpoint to resume in {run_folder}. Check output_dir, or pass "
        "resume_from_checkpoint='auto' to start afresh when there is none."
    )


def restore(session: Session, resume: Resume, updater: Updater) -> RngState | None:
    """Load the weights, the optimizer and the Trainer's state. Returns the generators' state, not yet set."""
    trainer, folder = session.trainer, resume.folder
    try:
        trainer.state = TrainerState.load_from_json(str(folder / TRAINER_STATE))
    except (ValueError, TypeError) as error:
        raise folders.damaged(folder / TRAINER_STATE, describe(error)) from error
    _require_same_labels(trainer.model, folder)
    generators = None
    if resume.weights_only:
        warnings.warn(f"{folder} has only weights, so the optimizer starts afresh from them.", stacklevel=2)
    else:
        generators = load_training_state(session.parts, folder, updater, trainer.lr_scheduler)
    session.private.load_weights(folder)
    session.private.load_callback_state()
    _find_best_again(trainer.state, folder)
    session.plan.record("resume", f"step {trainer.state.global_step}", f"from {folder}")
    return generators


def _require_same_labels(model: Any, folder: Path) -> None:
    """The weights would fit, and mean something else."""
    labels = list((getattr(getattr(model, "config", None), "id2label", None) or {}).values())
    if labels and (folder / "config.json").exists():
        saved = json.loads((folder / "config.json").read_text(encoding="utf-8")).get("id2label") or {}
        if len(saved) == len(labels) and saved != {str(n): label for n, label in model.config.id2label.items()}:
            raise CheckpointError(
                f"The checkpoint {folder} has the labels {list(saved.values())[:5]}, and the model {labels[:5]}. "
                "Give the same labels in the same order, or start a new run."
            )


def _find_best_again(state: Any, resumed: Path) -> None:
    """The run's folder may have moved."""
    if state.best_model_checkpoint is None:
        return
    recorded = Path(state.best_model_checkpoint)
    found = next((path for path in (resumed.parent / recorded.name, recorded) if path.is_dir()), None)
    state.best_model_checkpoint = found and str(found)
    if found is None:
        warnings.warn(f"The best checkpoint, {recorded}, is gone; the best from here on is kept.", stacklevel=2)
        state.best_metric = state.best_global_step = None


def write(session: Session, run: Run, updater: Updater, trial: Any) -> None:
    """All processes call this, and rank 0 writes."""
    trainer, settings, world = session.trainer, session.settings(), session.parts.groups.world
    run_folder = session.private.run_folder(trial)
    folder = run_folder / f"checkpoint-{trainer.state.global_step}"
    trainer.store_flos()
    _note_best(trainer.state, folder, run)
    _note_callbacks(trainer)
    contents = {}
    if not settings.save_only_model:
        data_rng = {"epoch_start": run.epoch_start, "before_read_ahead": run.before_read_ahead}
        contents = gather_training_state(session.parts, updater, trainer.lr_scheduler, data_rng)
    manifest = {
        "run": run.id,
        "step_rows": run.step_rows,
        "position": run.position and dataclasses.asdict(run.position),
        "weighting": run.weighting and dataclasses.asdict(run.weighting),
        "weights_only": settings.save_only_model,
    }
    staging = folders.staging_path(folder)
    with folders.staged(folder, manifest) if world.rank == 0 else nullcontext():
        session.private.save_model_for_checkpoint(staging)
        if world.rank == 0:
            write_training_state(contents, staging)
            trainer.state.save_to_json(str(staging / TRAINER_STATE))
    if settings.push_to_hub:
        session.private.push_checkpoint(folder)
    if world.rank == 0 and (settings.save_total_limit or 0) > 0:
        protected = {folder, Path(trainer.state.best_model_checkpoint or folder)}
        folders.rotate(run_folder, run.id, settings.save_total_limit or 0, protected)
    world.barrier()


def _note_best(state: Any, folder: Path, run: Run) -> None:
    best = folder.with_name(f"checkpoint-{state.best_global_step}")
    if state.best_global_step and (best == folder or folders.run_of(best) == run.id):
        state.best_model_checkpoint = str(best)


def stateful_callbacks(trainer: Any) -> list[Any]:
    return [
        each for each in (*trainer.callback_handler.callbacks, trainer.control) if isinstance(each, ExportableState)
    ]


def _note_callbacks(trainer: Any) -> None:
    trainer.state.stateful_callbacks = TrainerState(stateful_callbacks=stateful_callbacks(trainer)).stateful_callbacks
