"""The stock Trainer with the types that its attributes have during a run, and what a subclass has overridden."""

from collections.abc import Collection
from typing import Any

import torch
import transformers
from torch import nn

from anychip.checks.objective import is_stock_model

# The stock loops call these, and ours have no place for them.
_NEVER_CALLED = (
    "_clip_grad_norm",
    "_finalize_training",
    "_get_grad_norm",
    "_init_training_state",
    "_maybe_log_save_evaluate",
    "_prepare_for_training",
    "_rotate_checkpoints",
    "_run_epoch",
    "_wrap_model",
    "get_batch_samples",
    "get_resumed_dataloader",
    "set_initial_training_values",
)


class BaseTrainer(transformers.Trainer):
    model: nn.Module
    optimizer: torch.optim.Optimizer
    lr_scheduler: Any
    current_flos: float  # type: ignore[assignment]
    #: The attributes that are not a subclass's own.
    _stock_attributes: Collection[str] = ()
    # Copies of an earlier `training_step` read these.
    use_apex = do_grad_scaling = False
    _scales_as_stock = _accepts_loss_kwargs = False

    @property
    def model_accepts_loss_kwargs(self) -> bool:
        """Normally false, so that each micro-batch gets its own mean: a model may take the count and not use it."""
        return self._accepts_loss_kwargs and self._scales_as_stock

    @model_accepts_loss_kwargs.setter
    def model_accepts_loss_kwargs(self, accepts: bool) -> None:
        self._accepts_loss_kwargs = accepts


def overrides(trainer: BaseTrainer, method: str) -> bool:
    classes = (cls for cls in type(trainer).__mro__ if cls is not transformers.Trainer)
    theirs = (cls for cls in classes if not cls.__module__.startswith("anychip."))
    return any(method in vars(owner) for owner in (trainer, *theirs))


def ignored_overrides(trainer: BaseTrainer) -> list[str]:
    return [name for name in _NEVER_CALLED if overrides(trainer, name)]


def has_stock_loss(trainer: BaseTrainer) -> bool:
    return is_stock_model(trainer.model) and not trainer.compute_loss_func and not overrides(trainer, "compute_loss")


def notify(trainer: BaseTrainer, event: str) -> None:
    """Tell the callbacks of an event, such as "on_step_end"."""
    trainer.control = getattr(trainer.callback_handler, event)(trainer.args, trainer.state, trainer.control)
