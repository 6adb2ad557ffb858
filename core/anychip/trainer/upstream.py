"""Every private name of transformers or accelerate that anychip touches. A test fails when one moves."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType, TorchDynamoPlugin
from torch.utils.data import RandomSampler, SequentialSampler
from transformers.trainer_pt_utils import LengthGroupedSampler
from transformers.trainer_utils import TrainOutput

from anychip.batching import length, to_device
from anychip.contracts import Processes

if TYPE_CHECKING:
    from anychip.trainer.session import Session


# The stock loops call these, and ours have no place for them.
_NEVER_CALLED = (
    "_clip_grad_norm",
    "_finalize_training",
    "_get_grad_norm",
    "_init_training_state",
    "_load_optimizer_and_scheduler",
    "_load_rng_state",
    "_maybe_log_save_evaluate",
    "_prepare_for_training",
    "_rotate_checkpoints",
    "_run_epoch",
    "_save_optimizer_and_scheduler",
    "_save_rng_state",
    "_wrap_model",
    "get_batch_samples",
    "get_resumed_dataloader",
    "set_initial_training_values",
)
#: The last parameter that each of these has gained, and its place.
GROWN_SIGNATURES = {
    "_get_train_sampler": (1, "train_dataset"),
    "compute_loss": (4, "num_items_in_batch"),
    "create_scheduler": (2, "optimizer"),
    "log": (2, "start_time"),
    "prediction_step": (4, "ignore_keys"),
    "save_model": (2, "_internal_call"),
    "training_step": (3, "num_items_in_batch"),
}


def ignored_overrides(cls: type) -> list[str]:
    own = [base for base in cls.__mro__ if base is not transformers.Trainer]
    return [name for name in _NEVER_CALLED if any(name in vars(base) for base in own)]


class TrialEnded(Exception):
    """A search has ended this trial in another process."""


class StockTrainer(transformers.Trainer):
    """Hands the stock Trainer's private steps to a session. Subclasses may still override them."""

    _session: Session
    # Copies of an earlier `training_step` read these.
    use_apex = do_grad_scaling = False

    def _inner_training_loop(
        self, *_: Any, trial: Any = None, ignore_keys_for_eval: list[str] | None = None, **__: Any
    ) -> TrainOutput:
        return self._run_training(trial, ignore_keys_for_eval)

    def _run_training(self, trial: Any, ignore_keys_for_eval: list[str] | None) -> TrainOutput:
        raise NotImplementedError

    def _write_checkpoint(self, trial: Any) -> None:
        raise NotImplementedError

    def _save_checkpoint(self, model: Any, trial: Any, metrics: Any = None) -> None:
        self._write_checkpoint(trial)

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(str(self.state.best_model_checkpoint))

    def _report_to_hp_search(self, trial: Any, step: int, metrics: dict[str, float]) -> None:
        """Only rank 0 has the study, and so hears that a trial is pruned. The others must stop with it."""
        if trial is None or self.hp_search_backend is None:
            return
        world = self._session.parts.groups.world
        try:
            super()._report_to_hp_search(trial, step, metrics)
        except Exception:
            world.all_gather_object(True)
            raise
        if any(world.all_gather_object(False)):
            raise TrialEnded

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        self._session.load_weights(Path(resume_from_checkpoint))

    def _move_model_to_device(self, model: Any, device: Any) -> None:
        self._session.place_early(model)

    def _prepare_input(self, data: Any) -> Any:
        return to_device(data, self._session.parts.backend)

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: Any) -> Any:
        """Counts in this process alone, so that each piece's loss is its own mean."""
        counts = []
        for batch in batch_samples:
            labels = batch.get("shift_labels", batch.get("labels")) if isinstance(batch, Mapping) else None
            if not isinstance(labels, torch.Tensor):
                return None
            shifts = getattr(self, "_loss_shifts_labels", False) and "shift_labels" not in batch
            counts.append((labels[..., 1:] if shifts else labels).ne(-100).sum())
        return torch.stack(counts).sum().to(device) if counts else None

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        session, strategy = self._session, self._session.settings().sampling
        by_length = strategy in ("group_by_length", "batch_rebalance")
        with session.sampling("group_by_length" if by_length else strategy):
            sampler = super()._get_train_sampler(*args, **kwargs)
        if strategy == "sequential" and isinstance(sampler, RandomSampler):  # transformers 4.57 has no such strategy.
            return SequentialSampler(sampler.data_source)
        if strategy == "batch_rebalance" and isinstance(sampler, LengthGroupedSampler):
            # The steps are those of a plain shuffle. The layout cuts them by length.
            session.row_lengths = [int(tokens) for tokens in sampler.lengths]
            return RandomSampler(session.row_lengths)
        if isinstance(sampler, LengthGroupedSampler):
            # The stock size counts one process's rows, which would make the order depend on the layout.
            sampler.batch_size = session.step_layout().step_rows
        return sampler

    def _get_eval_sampler(self, eval_dataset: Any) -> Any:
        """Always in order: the stock sampler shuffles the predictions when training groups by length."""
        return None if length(eval_dataset) is None else SequentialSampler(eval_dataset)


class Private:
    """Calls a trainer's private methods, which may be a subclass's."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def begin_training(self) -> None:
        trainer = self._trainer
        trainer._train_batch_size = trainer.args.train_batch_size
        if trainer._created_lr_scheduler:
            trainer.lr_scheduler, trainer._created_lr_scheduler = None, False

    def mark_tokens_seen(self) -> None:
        trainer = self._trainer
        # Renamed within 5.x.
        for name in ("_initial_num_input_tokens_seen", "initial_num_input_tokens_seen_for_session"):
            setattr(trainer, name, trainer.state.num_input_tokens_seen)

    def prepare_inputs(self, batch: Any) -> Any:
        return self._trainer._prepare_inputs(batch)

    def items_in(self, batch: Any, device: torch.device | None = None) -> Any:
        return self._trainer._get_num_items_in_batch([batch], device or self._trainer.accelerator.device)

    def learning_rate(self) -> float:
        return float(self._trainer._get_learning_rate())

    def evaluate(self, trial: Any, ignore_keys: list[str] | None, *, skip_scheduler: bool = False) -> Any:
        return self._trainer._evaluate(trial, ignore_keys, skip_scheduler=skip_scheduler)

    def is_new_best(self, metrics: Any, trial: Any) -> bool:
        return bool(self._trainer._determine_best_metric(metrics=metrics, trial=trial))

    def run_folder(self, trial: Any) -> Path:
        return Path(self._trainer._get_output_dir(trial))

    def save(self, folder: str, state_dict: dict[str, Any] | None) -> None:
        self._trainer._save(folder, state_dict=state_dict)

    def save_model_for_checkpoint(self, folder: Path) -> None:
        self._trainer.save_model(str(folder), _internal_call=True)

    def save_checkpoint(self, trial: Any) -> None:
        self._trainer._save_checkpoint(self._trainer.model_wrapped, trial)

    def load_weights(self, folder: Path) -> None:
        self._trainer._load_from_checkpoint(str(folder))

    def load_best_model(self, folder: Path) -> None:
        """`folder` is where the best checkpoint is for this process."""
        state = self._trainer.state
        recorded, state.best_model_checkpoint = state.best_model_checkpoint, str(folder)
        try:
            self._trainer._load_best_model()
        finally:
            state.best_model_checkpoint = recorded

    def load_callback_state(self) -> None:
        self._trainer._load_callback_state()

    def push_checkpoint(self, folder: Path) -> None:
        with self._trainer._session.saving_arguments():
            self._trainer._push_from_checkpoint(str(folder))

    def finish_pushing(self) -> None:
        self._trainer._finish_current_push()

    def add_memory_metrics(self, metrics: dict[str, float]) -> None:
        # The tracker tells the stage from the name of the function that calls it.
        def train() -> None:
            self._trainer._memory_tracker.stop_and_update_metrics(metrics)

        train()


def bind_device(args: Any, device: torch.device) -> None:
    """Replace the device that the arguments took for themselves. One process drives one device."""
    vars(args).update(_setup_devices=device, _n_gpu=int(device != torch.device("cpu")))


def tell_accelerate(processes: Processes, device: torch.device) -> None:
    """Fill accelerate's process-wide state, which other libraries' trainers ask for their rank and to communicate.

    Left to itself it would choose its own device, and on a CPU take every process for the only one.
    """
    joined = processes.size > 1 and torch.distributed.is_available() and torch.distributed.is_initialized()
    AcceleratorState._reset_state(reset_partial_state=True)
    PartialState._shared_state.update(
        _cpu=device == torch.device("cpu"),
        backend=torch.distributed.get_backend() if joined else None,
        debug=False,
        device=device,
        distributed_type=DistributedType.MULTI_CPU if joined else DistributedType.NO,
        fork_launched=False,
        num_processes=processes.size,
        process_index=processes.rank,
        local_process_index=processes.local_rank,
    )
    # Asking for this one raises unless it was built. With `cpu` it starts no engine.
    AcceleratorState("no", cpu=True, dynamo_plugin=TorchDynamoPlugin(backend="no"), _from_accelerator=True)


class LazyDevice:
    """A base for arguments that find their device only when it is asked for."""

    _n_gpu = 0

    @cached_property
    def _setup_devices(self) -> torch.device:
        return self._find_device()

    def _find_device(self) -> torch.device:
        raise NotImplementedError

    @contextmanager
    def _without_device(self) -> Iterator[None]:
        bind_device(self, torch.device("cpu"))
        yield
        del self._setup_devices
