"""Everything between `train()` and the first step."""

import math
import sys
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset
from transformers import TrainerState

from anychip.batching import SharedLoader, Steps, length
from anychip.errors import DataError
from anychip.runtime.processes import require_agreement
from anychip.runtime.updater import Updater
from anychip.trainer import data_checks
from anychip.trainer.checkpointing import stateful_callbacks
from anychip.trainer.session import Session


@dataclass(frozen=True)
class Duration:
    max_steps: int
    epochs: int
    #: For a stream of unknown length, the whole run.
    steps_per_epoch: int
    #: Whether the steps alone end the run, since earlier epochs were of another length.
    by_steps: bool = False

    @property
    def epoch_limit(self) -> int:
        return sys.maxsize if self.by_steps else self.epochs


def open_data(session: Session) -> tuple[SharedLoader, Steps]:
    trainer = session.trainer
    if not isinstance(trainer.train_dataset, IterableDataset):
        require_agreement(session.parts.groups.world, {"the number of training rows": length(trainer.train_dataset)})
    data_checks.require_rows(trainer.train_dataset, "training set")
    data_checks.require_rows(trainer.eval_dataset if session.settings().evaluates else None, "evaluation set")
    loader = session.share_loader(trainer.get_train_dataloader(), seeded=False)
    layout = session.step_layout(getattr(loader, "batch_size", None), loader.layout.drop_last)
    steps = loader.steps(layout)
    session.record_step_layout(layout)
    if steps.count == 0:
        raise no_steps(steps)
    return loader, steps


def check_labels(session: Session, loader: SharedLoader) -> None:
    check, held_out = session.label_check(), session.trainer.eval_dataset
    if not check.check_set(getattr(loader, "dataset", None), getattr(loader, "collate_fn", None)):
        raise data_checks.nothing_labelled()
    if session.settings().evaluates:
        for dataset in held_out.values() if isinstance(held_out, dict) else [held_out]:
            check.check_set(dataset, session.trainer.data_collator)


def no_steps(steps: Steps) -> DataError:
    if not steps.layout.drop_last:
        return data_checks.empty("training set")
    return DataError(
        f"The training set has fewer rows than one step of {steps.layout.step_rows}, and dataloader_drop_last "
        "drops them. Turn that off, or use a smaller batch."
    )


def plan_duration(session: Session, steps: Steps, set_was_replaced: bool) -> Duration:
    settings = session.settings()
    if steps.count is None:
        if settings.max_steps <= 0:
            raise DataError("The training data has no length, so the schedule cannot be made. Set max_steps.")
        return Duration(settings.max_steps, sys.maxsize, settings.max_steps)
    max_steps = settings.max_steps if settings.max_steps > 0 else math.ceil(settings.epochs * steps.count)
    by_steps = set_was_replaced and settings.max_steps > 0
    return Duration(max_steps, math.ceil(max_steps / steps.count), steps.count, by_steps)


def create_updater(session: Session, duration: Duration) -> Updater:
    trainer, placed = session.trainer, session.placed()
    _enable_activation_checkpointing(trainer.model, session.settings().activation_checkpointing)
    trainer.create_optimizer_and_scheduler(num_training_steps=duration.max_steps)
    trainer.model.zero_grad()
    return Updater(session.parts, [placed], trainer.optimizer)


def _enable_activation_checkpointing(model: Any, keywords: dict[str, Any] | None) -> None:
    """Later releases of transformers have done this in `train()` already."""
    if keywords is not None and not any(vars(module).get("gradient_checkpointing") for module in model.modules()):
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": False, **keywords})


def fresh_state(session: Session) -> TrainerState:
    return TrainerState(stateful_callbacks=stateful_callbacks(session.trainer))


def announce(session: Session, loader: SharedLoader, duration: Duration, trial: Any) -> None:
    """Complete the state, and give the callbacks what they are handed with each event."""
    trainer, settings = session.trainer, session.settings()
    state, handler = trainer.state, trainer.callback_handler
    state.is_hyper_param_search = trial is not None
    state.train_batch_size = settings.piece_rows
    state.epoch = state.epoch or 0
    state.compute_steps(trainer.args, duration.max_steps)
    state.init_training_references(trainer, duration.max_steps, duration.epochs, trial)
    session.private.mark_tokens_seen()
    handler.model, handler.optimizer, handler.lr_scheduler = (
        trainer.model,
        trainer.optimizer,
        trainer.lr_scheduler,
    )
    handler.train_dataloader = loader
    # transformers' own answer to SIGTERM, for enable_jit_checkpoint, would take the signal from ours.
    handler.callbacks[:] = [each for each in handler.callbacks if type(each).__name__ != "JITCheckpointCallback"]
