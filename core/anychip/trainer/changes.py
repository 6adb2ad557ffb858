"""Tells a resumed run what differs from its checkpoint, and which value is in force."""

import numpy as np
import torch
import xxhash
from transformers import TrainingArguments

from anychip.arguments.settings import training_values
from anychip.batching.indexed import EpochSeededSampler, telling_examples
from anychip.batching.prepared_loader import PreparedLoader
from anychip.batching.steps import length
from anychip.batching.tensors import leaves
from anychip.errors import warn
from anychip.plan import Plan
from anychip.trainer.run_record import RunRecord

# The optimizer's and the generators' saved state holds these.
_FROM_THE_CHECKPOINT = (
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
    "data_seed",
    "learning_rate",
    "optim_args",
    "seed",
    "weight_decay",
)
_FROM_THE_ARGUMENTS = (
    "dataloader_drop_last",
    "eval_steps",
    "greater_is_better",
    "group_by_length",
    "label_smoothing_factor",
    "logging_steps",
    "lr_scheduler_kwargs",
    "lr_scheduler_type",
    "max_grad_norm",
    "max_steps",
    "metric_for_best_model",
    "neftune_noise_alpha",
    "num_train_epochs",
    "precision",
    "save_steps",
    "train_sampling_strategy",
    "warmup_ratio",
    "warmup_steps",
)


class ResumeChanges:
    """Each comparison also leaves the values that are now in force in the run's record."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        #: The checkpoint's step, once it is loaded.
        self.step: int | None = None
        #: The arguments that differ from the checkpoint's, and whether its value is the one in force.
        self.arguments: dict[str, bool] = {}
        #: Whether the schedule may be another than the checkpoint's.
        self.may_affect_schedule = False

    def compare_step_size(self, record: RunRecord, in_force: int, asked: int) -> None:
        record.step_rows = in_force
        if in_force != asked:
            self.arguments["effective_batch_size"] = True
            warn(f"The resumed run keeps its {in_force} examples a step, not {asked}.")

    def compare_arguments(self, record: RunRecord, args: TrainingArguments, precision: str) -> None:
        values = {
            **training_values(args),
            "learning_rate": repr(float(args.learning_rate)),
            "precision": repr(precision),
        }
        for name in filter(values.__contains__, (*_FROM_THE_CHECKPOINT, *_FROM_THE_ARGUMENTS)):
            saved, given = record.settings.get(name, values[name]), values[name]
            kept = name in _FROM_THE_CHECKPOINT and not record.weights_only
            record.settings[name] = in_force = saved if kept else given
            if saved.removesuffix(".0") != given.removesuffix(".0"):
                self.arguments[name] = kept
                self._report(name, in_force, f"{name} was {saved} in the checkpoint and is {given} now")

    def compare_data(self, record: RunRecord, loader: PreparedLoader) -> bool:
        """Returns whether the examples seem to be those of the checkpoint."""
        if isinstance(sampler := getattr(loader, "sampler", None), EpochSeededSampler):
            sampler.seed = record.shuffle_seed = sampler.seed if record.shuffle_seed is None else record.shuffle_seed
        dataset = getattr(loader, "dataset", None)
        if streams := isinstance(dataset, torch.utils.data.IterableDataset):
            self._compare_workers(record, repr(getattr(loader, "num_workers", 0)))
        size = None if streams else length(dataset)
        saved, record.data = record.data, {"rows": size, "sample": _digest(telling_examples(dataset)) if size else None}
        if saved is not None and saved != record.data:
            record.set_was_replaced = True
            how = f"had {saved['rows']} examples and has {size}" if saved["rows"] != size else "has other examples"
            done = f", after its first {record.position.rows if record.position else 0} examples"
            self._report("training set", "the new set", f"the training set {how} now", done)
        return saved == record.data

    def _compare_workers(self, record: RunRecord, workers: str) -> None:
        name = "dataloader_num_workers"
        saved, record.settings[name] = record.settings.get(name, workers), workers
        if saved != workers and {saved, workers} != {"0", "1"}:
            self.arguments[name] = False
            risk = ", with which the stream comes in another order, so this epoch may repeat or miss examples"
            self._report(name, workers, f"{name} was {saved} in the checkpoint and is {workers} now", risk)

    def _report(self, topic: str, in_force: str, change: str, detail: str = "") -> None:
        self.may_affect_schedule = True
        self.plan.record(f"changed {topic}", in_force, change + detail)
        warn(f"On resuming, {change}. In force: {in_force}{detail}.")


def _digest(examples: object) -> str:
    plain = (leaf.tolist() if isinstance(leaf, torch.Tensor | np.ndarray) else leaf for leaf in leaves(examples))
    # Any other object's text may hold its address.
    return xxhash.xxh3_64_hexdigest(repr([v for v in plain if isinstance(v, str | int | float | list)]).encode())
