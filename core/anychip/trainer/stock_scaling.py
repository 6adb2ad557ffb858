"""Finds whether a subclass scales its loss for the full step itself, and so must run as under the stock loop."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from anychip.attributes import replaced
from anychip.batching.step_layout import StepLayout
from anychip.batching.steps import Step
from anychip.batching.tensors import Batch
from anychip.checks.probe import PassFailed, Probe, decide
from anychip.checks.samples import samples
from anychip.checks.weighting import unlabelled
from anychip.contracts import Collectives
from anychip.errors import SettingError
from anychip.trainer.compat.base_trainer import BaseTrainer, overrides, own_versions
from anychip.trainer.compat.private_calls import ItemCount, PrivateCalls
from anychip.trainer.trainer_objective import TrainerObjective

#: Where a loss may read a setting: objects, each with the name of its attribute.
_Holders = list[tuple[object, str]]


def why_scaled_as_stock(objective: TrainerObjective, batch: Batch, *, may_probe: bool) -> str | None:
    """All ranks call this with the same batch."""
    trainer, function = objective.trainer, objective.trainer.compute_loss_func
    declared = getattr(trainer, "loss_is_scaled_for_ga", None)
    # Before that attribute existed, libraries said the same with a placeholder for the function.
    if declared or not (function is None or callable(function)):
        return "the Trainer says that it scales its loss for accumulation itself"
    if overrides(trainer, "_prepare_inputs") and not isinstance(batch, Mapping):
        return "_prepare_inputs makes the model's inputs, so a batch does not show what the loss is a mean over"
    accumulates = trainer.args.gradient_accumulation_steps > 1
    if not accumulates and objective.placed.mesh.data.size == 1:
        return None
    if accumulates and not all(map(_divides_or_delegates, own_versions(trainer, "training_step"))):
        return "training_step neither calls the stock one nor names the accumulation, so its scale is not known"
    if any(map(_calls_backward_itself, own_versions(trainer, "training_step"))):
        return "training_step calls loss.backward(), so its loss cannot be weighted"
    is_custom = function is not None or overrides(trainer, "compute_loss")
    return _probe_of_scale(objective, batch) if may_probe and is_custom and declared is None else None


def _divides_or_delegates(step: object) -> bool:
    """Judge by the names in its code, since a `training_step` may update weights and so cannot be probed."""
    names = getattr(getattr(step, "__code__", None), "co_names", ())
    if any(name.endswith(("training_step", "gradient_accumulation_steps")) for name in names):
        return True
    return hasattr(step, "__wrapped__") and _divides_or_delegates(step.__wrapped__)


def _calls_backward_itself(step: Any) -> bool:
    names = getattr(getattr(inspect.unwrap(step), "__code__", None), "co_names", ())
    return "backward" in names and "accelerator" not in names


def _probe_of_scale(objective: TrainerObjective, batch: Batch) -> str | None:
    if (sample := next(samples(batch), None)) is None:
        return None
    few = next((half for half in sample.halves if not unlabelled(half, objective.label_names)), sample.full)

    def check(probe: Probe) -> str | None:
        try:
            usual = probe.measure(few, _eagerly)
        except PassFailed:
            return None
        if probe.norm(usual) == 0 and objective.trainer.args.gradient_accumulation_steps > 1:
            return "the loss had no gradient on a few examples, so its scale is not known"
        for setting, holders in _settings_that_divide_a_step(objective.trainer).items():
            with suppress(PassFailed), _doubled(holders):
                changed = probe.measure(few, _eagerly)
                if probe.is_finite(usual, changed) and not probe.agree(changed, usual):
                    return f"checked on a few examples: the loss changes with {setting}"
        with suppress(PassFailed):
            if _counts_other_ranks_labels(probe, batch):
                return "checked on a few examples: the loss changes with the other ranks' labels"
        return ""

    return decide(objective, check, lambda reason: None if reason is None else not reason) or None


@contextmanager
def _eagerly() -> Iterator[None]:
    """A compiled loss is not compiled for a probe."""
    with torch.compiler.set_stance("force_eager"):
        yield


def _settings_that_divide_a_step(trainer: BaseTrainer) -> dict[str, _Holders]:
    args, state = trainer.args, trainer.args.distributed_state
    settings: dict[str, _Holders] = {
        "per_device_train_batch_size": [(args, "per_device_train_batch_size"), (trainer, "_train_batch_size")]
    }
    if args.gradient_accumulation_steps > 1:
        holders: _Holders = [(args, "gradient_accumulation_steps"), (trainer, "current_gradient_accumulation_steps")]
        settings["gradient_accumulation_steps"] = holders
    if args.world_size > 1:
        settings["the number of processes"] = [(state, "num_processes")]
    return settings


@contextmanager
def _doubled(holders: _Holders) -> Iterator[None]:
    with ExitStack() as undo:
        for holder, name in holders:
            undo.enter_context(replaced(holder, **{name: 2 * getattr(holder, name)}))
        yield


def _counts_other_ranks_labels(probe: Probe, batch: Batch) -> bool:
    """Give the other ranks the same example with fewer labels, and see whether the first's loss moves."""
    objective, group = probe.objective, probe.placed.mesh.data
    columns = [name for name in objective.label_names if isinstance(batch.get(name), torch.Tensor)]
    if group.size == 1 or not columns:
        return False
    relabelled = (each for each in samples(batch, columns[0], objective.label_rules) if each.is_one_example)
    if (sample := next(relabelled, None)) is None:
        return False
    usual = probe.loss(sample.full, _eagerly)
    beside_others = probe.loss(sample.full if group.rank == 0 else sample.halves[0], _eagerly)
    return probe.is_finite(usual) and not probe.agree(beside_others if group.rank == 0 else usual, usual)


def require_stock_steps(layout: StepLayout, accumulation: int, reason: str) -> None:
    """Refuse steps of another size than the one that the loss is scaled for."""
    stock_size = layout.micro_batch_size * accumulation * layout.ranks
    if layout.step_size != stock_size:
        raise SettingError(
            f"A step has {layout.step_size} examples, from effective_batch_size or the checkpoint, but the loss is "
            f"scaled for {layout.micro_batch_size} x {accumulation} x {layout.ranks} ranks = {stock_size} ({reason}). "
            "Choose per_device_train_batch_size and gradient_accumulation_steps so that the two agree."
        )


@contextmanager
def scaling_as_stock(trainer: BaseTrainer) -> Iterator[None]:
    """Give back the two settings by which the stock Trainer's methods scale a loss for the full step."""
    asked = getattr(trainer.args.distributed_state, "averages_tokens", False)
    with replaced(trainer, _scales_as_stock=True), replaced(trainer.args, average_tokens_across_devices=asked):
        yield


def items_in_step(trainer: BaseTrainer, step: Step, group: Collectives, device: torch.device) -> ItemCount:
    """Count the labels that the stock loop would pass as `num_items_in_batch`. All ranks call this."""
    if not trainer.model_accepts_loss_kwargs and trainer.compute_loss_func is None:
        return None
    own = PrivateCalls(trainer).items_in([each.batch for each in step.micro_batches], torch.device("cpu"))
    counts = [count for count in group.all_gather_object(own) if count is not None]
    if not counts:
        return None
    # A rank without examples runs only fillers, for which any count will do.
    return torch.as_tensor(sum(counts) if trainer.args.average_tokens_across_devices or own is None else own).to(device)
