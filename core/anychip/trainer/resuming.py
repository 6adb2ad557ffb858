"""Which checkpoint a Trainer resumes, and what comes back out of it."""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from transformers import EarlyStoppingCallback, TrainerState

from anychip.checkpoints import files
from anychip.checkpoints.manifest import MANIFEST, TRAINER_STATE, damaged
from anychip.checkpoints.reader import VerifiedCheckpoint, open_checkpoint, open_newest
from anychip.checkpoints.training_state import TrainingState
from anychip.errors import CheckpointError, describe, warn
from anychip.layout.mesh import Mesh
from anychip.plan import Plan
from anychip.randomness import RngState
from anychip.trainer.changes import ResumeChanges
from anychip.trainer.compat.base_trainer import BaseTrainer
from anychip.trainer.compat.private_calls import PrivateCalls
from anychip.trainer.run_record import RunRecord

#: A path, true for the newest checkpoint, or "auto" for the newest if there is one.
ResumeFrom = str | os.PathLike[str] | bool | None


@dataclass(frozen=True)
class Resume:
    folder: Path
    record: RunRecord
    passed_over: tuple[Path, ...]


def find_resume(wanted: ResumeFrom, run_folder: Path, mesh: Mesh, plan: Plan) -> Resume | None:
    """Open the checkpoint that rank 0 was asked to resume, if any."""
    if (opened := _open(mesh.world.broadcast_object(wanted), run_folder, mesh, plan)) is None:
        return None
    folder = opened.folder
    if not (folder / TRAINER_STATE).exists():
        raise CheckpointError(
            f"{folder} is not a Trainer's checkpoint: it has no {TRAINER_STATE}. "
            "To start from its weights, load them with from_pretrained."
        )
    if opened.manifest is None:
        warn(f"{folder} has no {MANIFEST}, so changed bytes in its files would go unnoticed.")
    stock = RunRecord(position=None, weights_only=not (folder / files.OPTIMIZER).exists())
    return Resume(folder, RunRecord.from_manifest(opened.manifest) if opened.manifest else stock, opened.passed_over)


def _open(wanted: ResumeFrom, run_folder: Path, mesh: Mesh, plan: Plan) -> VerifiedCheckpoint | None:
    if (word := str(wanted).lower()) in ("none", "false", ""):
        return None
    if isinstance(wanted, str | os.PathLike) and word not in ("true", "auto"):
        path = Path(wanted).expanduser()
        if mesh.world.broadcast_object(any(path.glob("checkpoint-*"))):
            raise CheckpointError(
                f"{path} is not a Trainer's checkpoint, but a folder of them. Name one, or pass True for the newest."
            )
        return open_checkpoint(path, mesh)
    if opened := open_newest(run_folder, mesh):
        return opened
    if word != "auto":
        raise CheckpointError(
            f"There is no checkpoint to resume in {run_folder}. Check output_dir, or pass "
            "resume_from_checkpoint='auto' to start afresh when there is none."
        )
    plan.record("resume", "no", f"there is no checkpoint in {run_folder} yet")
    return None


def restore(trainer: BaseTrainer, resume: Resume, state: TrainingState, changes: ResumeChanges) -> RngState | None:
    """Load the weights, the optimizer and the Trainer's state. Returns the generators' state, not yet set."""
    folder, private = resume.folder, PrivateCalls(trainer)
    try:
        trainer.state = TrainerState.load_from_json(str(folder / TRAINER_STATE))
    except (ValueError, TypeError) as error:
        raise damaged(folder / TRAINER_STATE, describe(error)) from error
    _require_same_labels(trainer.model, folder)
    generators = None
    if resume.record.weights_only:
        warn(f"{folder} has only weights, so the optimizer starts afresh from them.")
    else:
        generators = _restore_training_state(trainer, folder, state, changes)
    private.load_weights(folder)
    private.load_callback_state()
    if changes.arguments.keys() & {"metric_for_best_model", "greater_is_better"}:
        trainer.state.best_model_checkpoint = trainer.state.best_metric = trainer.state.best_global_step = None
    _find_best_again(trainer.state, folder)
    changes.plan.record("resume", f"step {trainer.state.global_step}", f"from {folder}")
    return generators


def _restore_training_state(
    trainer: BaseTrainer, folder: Path, state: TrainingState, changes: ResumeChanges
) -> RngState | None:
    scheduler = trainer.lr_scheduler
    follows_steps = isinstance(scheduler, LambdaLR)
    followed_steps = "lr_lambdas" in files.load(folder / files.SCHEDULER)
    same_kind = (follows_steps and followed_steps) or "lr_scheduler_type" not in changes.arguments
    generators = (state if same_kind else replace(state, scheduler=None)).restore(folder, awaits_callbacks=True)
    if not same_kind:
        for group in trainer.optimizer.param_groups:
            group["lr"] = group.get("initial_lr", group["lr"])
    if follows_steps and changes.may_affect_schedule:
        # The saved rate is the old schedule's.
        scheduler.last_epoch = (scheduler.last_epoch if same_kind else trainer.state.global_step) - 1
        scheduler.step()
    return generators


def had_stopped_early(trainer: BaseTrainer) -> bool:
    """Any other callback's stop, such as one for a time limit, is meant to be resumed from."""
    if not trainer.args.restore_callback_states_from_checkpoint:
        return False
    stoppers = (each for each in trainer.callback_handler.callbacks if isinstance(each, EarlyStoppingCallback))
    return any(each.early_stopping_patience_counter >= max(each.early_stopping_patience, 1) for each in stoppers)


def _require_same_labels(model: nn.Module, folder: Path) -> None:
    """Refuse a checkpoint of other labels, whose weights would fit and mean something else."""
    id2label = getattr(getattr(model, "config", None), "id2label", None) or {}
    if (labels := list(id2label.values())) and (folder / "config.json").exists():
        saved = json.loads((folder / "config.json").read_text(encoding="utf-8")).get("id2label") or {}
        if len(saved) == len(labels) and saved != {str(n): label for n, label in id2label.items()}:
            raise CheckpointError(
                f"The checkpoint {folder} has the labels {list(saved.values())[:5]}, and the model {labels[:5]}. "
                "Give the same labels in the same order, or start a new run."
            )


def _find_best_again(state: TrainerState, resumed: Path) -> None:
    """Point the state at the best checkpoint, since the run's folder may have moved."""
    if state.best_model_checkpoint is None:
        return
    recorded = Path(state.best_model_checkpoint)
    found = next((path for path in (resumed.parent / recorded.name, recorded) if path.is_dir()), None)
    state.best_model_checkpoint = str(found) if found else None
    if found is None:
        warn(f"The best checkpoint, {recorded}, is gone; the best from here on is kept.")
        state.best_metric = state.best_global_step = None
