"""Tells of requests that would have no effect, where the stock Trainer says nothing."""

from collections.abc import Collection
from typing import Any

from torch import nn
from torch.optim import Optimizer

from anychip.batching.steps import Example, is_stored
from anychip.batching.tensors import same_values
from anychip.errors import DataError, describe, warn
from anychip.layout.optimizer_kinds import optimized_weights
from anychip.randomness import restoring_rng
from anychip.trainer.compat.base_trainer import BaseTrainer, overrides


class LeftOutWeights:
    """The weights that are not in the optimizer. If one gets a gradient, it was probably meant to be trained."""

    def __init__(self, model: nn.Module, optimizer: Optimizer) -> None:
        self._optimizer, optimized = optimizer, set(optimized_weights(optimizer))
        self._names = {weight: name for name, weight in model.named_parameters() if weight not in optimized}

    def warn_of_gradients(self) -> None:
        if not (thawed := [weight for weight in self._names if weight.grad is not None]):
            return
        optimized = set(optimized_weights(self._optimizer))
        names = {weight: self._names.pop(weight) for weight in thawed}
        if idle := [name for weight, name in names.items() if weight not in optimized]:
            warn(
                f"{len(idle)} parameters, such as {idle[0]!r}, get gradients but are not in the optimizer, so it "
                "never updates them. Freeze them, add them with optimizer.add_param_group, or pass an optimizer that "
                "has them from the start. Between two calls of train(), set trainer.optimizer = None."
            )


def check_schedules(trainer: BaseTrainer, steps: int) -> None:
    """Warn of a warm-up or an interval that nothing will follow."""
    args, group = trainer.args, trainer.optimizer.param_groups[0]
    is_constant = args.lr_scheduler_type == "constant" and group.get("lr") == group.get("initial_lr")
    # A schedule-free optimizer warms up by itself.
    if is_constant and args.get_warmup_steps(steps) and "warmup_steps" not in group:
        warn("A warm-up is set, but lr_scheduler_type='constant' has none. Use 'constant_with_warmup'.")
    if args.eval_steps and args.eval_strategy == "no":
        warn("eval_steps is set, but nothing is evaluated during training. Set eval_strategy='steps'.")


def check_evaluation(trainer: BaseTrainer, found: Collection[str], *, predicting: bool) -> None:
    """Warn if an evaluation could not give what was asked for. `found` names its outputs, and "loss" if it had one."""
    no_names = "no argument of the model's forward is named for labels. Set label_names, such as ['labels']"
    if trainer.compute_metrics is None:
        if not (predicting or trainer.label_names or "loss" in found or overrides(trainer, "evaluate")):
            warn(f"The evaluation has no loss, since {no_names}.")
        return
    if "predictions" not in found:
        why = "there are no predictions. Turn prediction_loss_only off, and have the model return more than its loss"
    elif "label_ids" in found or (predicting and trainer.label_names):  # A test set need not have labels.
        return
    else:
        why = f"the batches lack one of {trainer.label_names}. Add it, or set label_names"
        why = why if trainer.label_names else no_names
    warn(f"compute_metrics is not called, since {why}.")


def check_transform(dataset: Any, kept: Any) -> None:
    """Find whether a data set's transform reads a column that was removed, by trying it on the first example."""
    if kept is dataset or is_stored(dataset) or not len(dataset):
        return
    if not (removed := [name for name in dataset.column_names if name not in kept.column_names]):
        return
    cause = f"since the columns {removed} are removed before it runs. Set remove_unused_columns=False."
    try:
        meant, again = _first_example(dataset), _first_example(dataset)
    except Exception:
        return  # It is written for the columns that are kept.
    try:
        given = _first_example(kept)
    except Exception as error:
        raise DataError(f"The data set's transform fails ({describe(error)}), {cause}") from error
    # A transform with a generator of its own gives other values each time.
    steady = [name for name in meant if name not in removed and same_values(meant[name], again.get(name))]
    if changed := [name for name in steady if not same_values(meant[name], given.get(name))]:
        warn(f"The data set's transform gives another {changed[0]!r} or none, {cause}")


def _first_example(dataset: Any) -> Example:
    with restoring_rng():
        return dataset[0]
