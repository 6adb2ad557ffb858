"""Tells a resumed run what differs from its checkpoint, and which value is in force."""

import warnings
from typing import Any

import numpy as np
import torch
import xxhash

from anychip.arguments.settings import training_values
from anychip.batching import SharedLoader, leaves, length
from anychip.batching.indexed import EpochSeededSampler, some_rows
from anychip.trainer.run_record import Run
from anychip.trainer.session import Session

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
    "greater_is_better",
    "group_by_length",
    "label_smoothing_factor",
    "lr_scheduler_kwargs",
    "lr_scheduler_type",
    "max_grad_norm",
    "max_steps",
    "metric_for_best_model",
    "neftune_noise_alpha",
    "num_train_epochs",
    "precision",
    "train_sampling_strategy",
    "warmup_ratio",
    "warmup_steps",
)


def settle_settings(session: Session, run: Run) -> None:
    values = {**training_values(session.trainer.args), "precision": repr(session.parts.precision_name)}
    for name in filter(values.__contains__, (*_FROM_THE_CHECKPOINT, *_FROM_THE_ARGUMENTS)):
        saved, given = run.settings.get(name, values[name]), values[name]
        kept = name in _FROM_THE_CHECKPOINT and not run.weights_only
        run.settings[name] = in_force = saved if kept else given
        if saved.removesuffix(".0") != given.removesuffix(".0"):
            session.changed_on_resume[name] = kept
            _report(session, name, in_force, f"{name} was {saved} in the checkpoint and is {given} now")


def settle_data(session: Session, run: Run, loader: SharedLoader) -> bool:
    """Returns whether the rows seem to be those of the checkpoint."""
    if isinstance(sampler := getattr(loader, "sampler", None), EpochSeededSampler):
        sampler.seed = run.shuffle_seed = sampler.seed if run.shuffle_seed is None else run.shuffle_seed
    dataset = getattr(loader, "dataset", None)
    rows = None if isinstance(dataset, torch.utils.data.IterableDataset) else length(dataset)
    saved, run.data = run.data, {"rows": rows, "sample": _digest(some_rows(dataset)) if rows else None}
    if saved is not None and saved != run.data:
        how = f"had {saved['rows']} rows and has {rows}" if saved["rows"] != rows else "has other rows"
        done = run.position.rows if run.position else 0
        _report(session, "training set", "the new set", f"the training set {how} now", f", after its first {done} rows")
    return saved == run.data


def _report(session: Session, topic: str, in_force: str, change: str, detail: str = "") -> None:
    session.plan.record(f"changed {topic}", in_force, change + detail)
    warnings.warn(f"On resuming, {change}. In force: {in_force}{detail}.", stacklevel=2)


def _digest(rows: Any) -> str:
    plain = (leaf.tolist() if isinstance(leaf, torch.Tensor | np.ndarray) else leaf for leaf in leaves(rows))
    # Any other object's text may hold its address.
    return xxhash.xxh3_64_hexdigest(repr([v for v in plain if isinstance(v, str | int | float | list)]).encode())
