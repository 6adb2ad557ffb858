"""Tells a resumed run what differs from its checkpoint, and which value is in force."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
import xxhash

from anychip.arguments.settings import training_values
from anychip.attributes import replaced
from anychip.batching import SharedLoader, leaves, length
from anychip.batching.indexed import EpochSeededSampler, some_rows
from anychip.errors import warn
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
    args = session.trainer.args
    values = {**training_values(args), "learning_rate": repr(float(args.learning_rate))}
    values["precision"] = repr(session.parts.precision_name)
    for name in filter(values.__contains__, (*_FROM_THE_CHECKPOINT, *_FROM_THE_ARGUMENTS)):
        saved, given = run.settings.get(name, values[name]), values[name]
        kept = name in _FROM_THE_CHECKPOINT and not run.weights_only
        run.settings[name] = in_force = saved if kept else given
        if saved.removesuffix(".0") != given.removesuffix(".0"):
            session.changed_on_resume[name] = kept
            _report(session, name, in_force, f"{name} was {saved} in the checkpoint and is {given} now")


def learning_rate_in_force(session: Session, run: Run) -> AbstractContextManager[None]:
    """Some schedules work their floor out from the rate that they are built with."""
    return replaced(session.trainer.args, learning_rate=float(run.settings["learning_rate"]))


def settle_data(session: Session, run: Run, loader: SharedLoader) -> bool:
    """Returns whether the rows seem to be those of the checkpoint."""
    if isinstance(sampler := getattr(loader, "sampler", None), EpochSeededSampler):
        sampler.seed = run.shuffle_seed = sampler.seed if run.shuffle_seed is None else run.shuffle_seed
    dataset = getattr(loader, "dataset", None)
    streams = isinstance(dataset, torch.utils.data.IterableDataset)
    if streams:
        _settle_workers(session, run, repr(getattr(loader, "num_workers", 0)))
    rows = None if streams else length(dataset)
    saved, run.data = run.data, {"rows": rows, "sample": _digest(some_rows(dataset)) if rows else None}
    if saved is not None and saved != run.data:
        run.set_was_replaced = True
        how = f"had {saved['rows']} rows and has {rows}" if saved["rows"] != rows else "has other rows"
        done = run.position.rows if run.position else 0
        _report(session, "training set", "the new set", f"the training set {how} now", f", after its first {done} rows")
    return saved == run.data


def _settle_workers(session: Session, run: Run, workers: str) -> None:
    name = "dataloader_num_workers"
    saved, run.settings[name] = run.settings.get(name, workers), workers
    if saved != workers and {saved, workers} != {"0", "1"}:
        session.changed_on_resume[name] = False
        risk = ", with which the stream comes in another order, so this epoch may repeat some rows and miss others"
        _report(session, name, workers, f"{name} was {saved} in the checkpoint and is {workers} now", risk)


def _report(session: Session, topic: str, in_force: str, change: str, detail: str = "") -> None:
    session.plan.record(f"changed {topic}", in_force, change + detail)
    warn(f"On resuming, {change}. In force: {in_force}{detail}.")


def _digest(rows: Any) -> str:
    plain = (leaf.tolist() if isinstance(leaf, torch.Tensor | np.ndarray) else leaf for leaf in leaves(rows))
    # Any other object's text may hold its address.
    return xxhash.xxh3_64_hexdigest(repr([v for v in plain if isinstance(v, str | int | float | list)]).encode())
