"""Which checkpoint a Trainer resumes, and what comes back out of it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.optim.lr_scheduler import LambdaLR
from transformers import EarlyStoppingCallback, TrainerState

from anychip.checkpoints import files
from anychip.checkpoints.manifest import MANIFEST, TRAINER_STATE, damaged
from anychip.errors import CheckpointError, describe, warn
from anychip.randomness import RngState
from anychip.runtime.storage import Opened, open_checkpoint, open_newest
from anychip.runtime.training_state import load_training_state
from anychip.runtime.updater import Updater
from anychip.trainer.run_record import Run
from anychip.trainer.session import Session


@dataclass(frozen=True)
class Resume:
    folder: Path
    run: Run
    passed_over: tuple[Path, ...]


def find_resume(session: Session, wanted: Any, run_folder: Path) -> Resume | None:
    """`wanted` is a path, true for the newest checkpoint, or "auto" for the newest if there is one."""
    if str(wanted).lower() in ("none", "false", "") or (opened := _open(session, wanted, run_folder)) is None:
        return None
    folder = opened.folder
    if not (folder / TRAINER_STATE).exists():
        raise CheckpointError(
            f"{folder} is not a Trainer's checkpoint: it has no {TRAINER_STATE}. "
            "To start from its weights, load them with from_pretrained."
        )
    if opened.manifest is None:
        warn(f"{folder} has no {MANIFEST}, so changed bytes in its files would go unnoticed.")
    stock = Run(position=None, weights_only=not (folder / "optimizer.pt").exists())
    return Resume(folder, Run.from_manifest(opened.manifest) if opened.manifest else stock, opened.passed_over)


def _open(session: Session, wanted: Any, run_folder: Path) -> Opened | None:
    parts, word = session.parts, str(wanted).lower()
    if word not in ("true", "auto"):
        path = Path(wanted).expanduser()
        if parts.groups.world.broadcast_object(any(path.glob("checkpoint-*"))):
            raise CheckpointError(
                f"{path} is not a Trainer's checkpoint, but a folder of them. Name one, or pass True for the newest."
            )
        return open_checkpoint(parts, path)
    if opened := open_newest(parts, run_folder):
        return opened
    if word == "true":
        raise CheckpointError(
            f"There is no checkpoint to resume in {run_folder}. Check output_dir, or pass "
            "resume_from_checkpoint='auto' to start afresh when there is none."
        )
    session.plan.record("resume", "no", f"there is no checkpoint in {run_folder} yet")
    return None


def restore(session: Session, resume: Resume, updater: Updater) -> RngState | None:
    """Load the weights, the optimizer and the Trainer's state. Returns the generators' state, not yet set."""
    trainer, folder = session.trainer, resume.folder
    try:
        trainer.state = TrainerState.load_from_json(str(folder / TRAINER_STATE))
    except (ValueError, TypeError) as error:
        raise damaged(folder / TRAINER_STATE, describe(error)) from error
    _require_same_labels(trainer.model, folder)
    generators = None
    if resume.run.weights_only:
        warn(f"{folder} has only weights, so the optimizer starts afresh from them.")
    else:
        generators = _restore_training_state(session, folder, updater)
    session.private.load_weights(folder)
    session.private.load_callback_state()
    if session.changed_on_resume.keys() & {"metric_for_best_model", "greater_is_better"}:
        trainer.state.best_model_checkpoint = trainer.state.best_metric = trainer.state.best_global_step = None
    _find_best_again(trainer.state, folder)
    session.plan.record("resume", f"step {trainer.state.global_step}", f"from {folder}")
    return generators


def _restore_training_state(session: Session, folder: Path, updater: Updater) -> RngState | None:
    scheduler = session.trainer.lr_scheduler
    follows_steps = isinstance(scheduler, LambdaLR)
    followed_steps = "lr_lambdas" in files.load(folder / files.SCHEDULER)
    same_kind = (follows_steps and followed_steps) or "lr_scheduler_type" not in session.changed_on_resume
    generators = load_training_state(session.parts, folder, updater, scheduler if same_kind else None)
    if not same_kind:
        for group in updater.optimizer.param_groups:
            group["lr"] = group.get("initial_lr", group["lr"])
    if follows_steps and any(topic.startswith("changed ") for topic in session.plan):
        # The saved rate is the old schedule's.
        scheduler.last_epoch = (scheduler.last_epoch if same_kind else session.trainer.state.global_step) - 1
        scheduler.step()
    return generators


def had_stopped_early(trainer: Any) -> bool:
    """Any other callback's stop, such as one for a time limit, is meant to be resumed from."""
    if not trainer.args.restore_callback_states_from_checkpoint:
        return False
    stoppers = (each for each in trainer.callback_handler.callbacks if isinstance(each, EarlyStoppingCallback))
    return any(each.early_stopping_patience_counter >= max(each.early_stopping_patience, 1) for each in stoppers)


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
        warn(f"The best checkpoint, {recorded}, is gone; the best from here on is kept.")
        state.best_metric = state.best_global_step = None
