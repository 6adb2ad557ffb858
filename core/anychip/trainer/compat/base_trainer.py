"""The stock Trainer with the types that its attributes have during a run, and what a subclass has overridden."""

import ast
import inspect
import textwrap
from collections.abc import Collection
from functools import lru_cache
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
# Ours never call the stock versions of these.
_REPLACED = ("_get_num_items_in_batch", "_inner_training_loop", "_save_checkpoint", "evaluation_loop", "save_model")


class BaseTrainer(transformers.Trainer):
    model: nn.Module
    optimizer: torch.optim.Optimizer
    lr_scheduler: Any
    current_flos: float  # type: ignore[assignment]
    #: The attributes that are not a subclass's own.
    _stock_attributes: Collection[str] = ()
    # Copies of an earlier `training_step` read these.
    use_apex = do_grad_scaling = False
    _scales_as_stock = _accepts_loss_kwargs = _engine_handles_state = False

    @property
    def model_accepts_loss_kwargs(self) -> bool:
        """Normally false, so that each micro-batch gets its own mean: a model may take the count and not use it."""
        return self._accepts_loss_kwargs and self._scales_as_stock

    @model_accepts_loss_kwargs.setter
    def model_accepts_loss_kwargs(self, accepts: bool) -> None:
        self._accepts_loss_kwargs = accepts


def own_versions(trainer: BaseTrainer, method: str) -> list[object]:
    """The versions of a method that the user or a library has written: in a subclass, or as a patch."""
    trainer_class: type = type(trainer)
    versions = [vars(owner)[method] for owner in (trainer, *_foreign_classes(trainer_class)) if method in vars(owner)]
    return [each for each in versions if getattr(each, "__module__", None) != transformers.Trainer.__module__]


@lru_cache(maxsize=8)
def _foreign_classes(trainer_class: type) -> list[type]:
    return [each for each in trainer_class.__mro__[:-1] if not each.__module__.startswith("anychip.")]


def overrides(trainer: BaseTrainer, method: str) -> bool:
    return bool(own_versions(trainer, method))


def acts_after(trainer: BaseTrainer, method: str) -> bool:
    """Whether an override may do more once the inherited method has returned, so far as its source shows."""
    return not all(_ends_with_call(version, f"super().{method}") for version in own_versions(trainer, method))


def _ends_with_call(function: Any, callee: str) -> bool:
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    except (OSError, TypeError, SyntaxError, ValueError):
        return False
    if not isinstance(definition, ast.FunctionDef) or definition.decorator_list:
        return False
    last = definition.body[-1]
    call = last.value if isinstance(last, ast.Expr | ast.Return) else None
    return isinstance(call, ast.Call) and ast.unparse(call.func) == callee


def ignored_overrides(trainer: BaseTrainer) -> list[str]:
    """Those that are never called, and patches of the stock class that one of our own methods hides."""
    stock = vars(transformers.Trainer)
    hidden = [name for name in _REPLACED if name in stock and stock[name] in own_versions(trainer, name)]
    return [name for name in _NEVER_CALLED if overrides(trainer, name)] + hidden


def has_stock_loss(trainer: BaseTrainer) -> bool:
    return is_stock_model(trainer.model) and not trainer.compute_loss_func and not overrides(trainer, "compute_loss")


def listener_to(trainer: BaseTrainer, event: str) -> str | None:
    """The name of the first callback's method that acts on an event."""
    for callback in trainer.callback_handler.callbacks:
        if getattr(getattr(callback, event), "__func__", None) is not getattr(transformers.TrainerCallback, event):
            return f"{type(callback).__name__}.{event}"
    return None


def notify(trainer: BaseTrainer, event: str) -> None:
    """Tell the callbacks of an event, such as "on_step_end"."""
    trainer.control = getattr(trainer.callback_handler, event)(trainer.args, trainer.state, trainer.control)
