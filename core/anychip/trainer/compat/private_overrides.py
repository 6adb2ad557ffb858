"""Overrides the stock Trainer's private steps. Subclasses may override them in turn."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import RandomSampler, SequentialSampler
from transformers.trainer_pt_utils import LengthGroupedSampler
from transformers.trainer_utils import TrainOutput

from anychip.arguments.choices import refuse
from anychip.attributes import replaced
from anychip.batching.steps import length
from anychip.batching.tensors import IGNORED, Batch, to_device
from anychip.checkpoints import files
from anychip.checkpoints.weights import load_placed_weights
from anychip.layout.together import failing_together
from anychip.trainer.binding import ArgumentBinding
from anychip.trainer.compat.base_trainer import BaseTrainer, has_stock_loss, overrides
from anychip.trainer.compat.private_calls import Metrics, Trial
from anychip.trainer.idle_requests import check_transform
from anychip.trainer.modes import set_optimizer_mode
from anychip.trainer.placement import ModelPlacement
from anychip.trainer.trainer_data import TrainerData


class TrialEnded(Exception):
    """A search has ended this trial on another rank."""


def _stock_when_called_by_hand(name: str) -> Callable[..., None]:
    """The engine saves and loads that state itself, and calls the method only for the sake of an override."""

    def method(self: "PrivateOverrides", *values: object, **keywords: object) -> None:
        if self._engine_handles_state:
            return
        mesh = self._argument_binding.engine.mesh
        if "optimizer" in name and (mesh.shards_models or mesh.new_zero_1):
            raise refuse(
                f"Calling {name} yourself, while the optimizer's state is sharded,",
                "Call trainer.runtime.save(folder, trainer.model, trainer.optimizer) or load on every rank.",
            )
        getattr(super(PrivateOverrides, self), name)(*values, **keywords)

    return method


class PrivateOverrides(BaseTrainer):
    _argument_binding: ArgumentBinding
    _model_placement: ModelPlacement
    _trainer_data: TrainerData

    def _inner_training_loop(
        self, *_: object, trial: Trial = None, ignore_keys_for_eval: list[str] | None = None, **__: object
    ) -> TrainOutput:
        return self._run_training(trial, ignore_keys_for_eval)

    def _run_training(self, trial: Trial, ignore_keys_for_eval: list[str] | None) -> TrainOutput:
        raise NotImplementedError

    def _write_checkpoint(self) -> None:
        raise NotImplementedError

    def _save_checkpoint(self, model: nn.Module, trial: Trial, metrics: Metrics | None = None) -> None:
        self._write_checkpoint()

    _save_optimizer_and_scheduler = _stock_when_called_by_hand("_save_optimizer_and_scheduler")
    _load_optimizer_and_scheduler = _stock_when_called_by_hand("_load_optimizer_and_scheduler")
    _save_rng_state = _stock_when_called_by_hand("_save_rng_state")
    _load_rng_state = _stock_when_called_by_hand("_load_rng_state")

    def _save_scaler(self, output_dir: str) -> None:
        loss_scale = self._argument_binding.engine.precision.loss_scale
        if loss_scale and self.args.should_save and not self._engine_handles_state:
            files.save_all({files.LOSS_SCALE: loss_scale.state_dict()}, Path(output_dir))

    def _load_scaler(self, checkpoint: str | None) -> None:
        loss_scale, file = self._argument_binding.engine.precision.loss_scale, Path(checkpoint or "", files.LOSS_SCALE)
        if loss_scale and checkpoint and file.exists() and not self._engine_handles_state:
            loss_scale.load_state_dict(files.load(file))

    def _load_best_model(self) -> None:
        # The saved weights are those of evaluation mode, which a later change to that mode would spoil.
        if set_optimizer_mode(self.optimizer, training=False):
            self.model.eval()
        self._load_from_checkpoint(str(self.state.best_model_checkpoint))

    def _report_to_hp_search(self, trial: Trial, step: int, metrics: Metrics) -> None:
        """Only rank 0 has the study, and so hears that a trial is pruned. The others must stop with it."""
        if trial is not None and self.hp_search_backend is not None:
            with failing_together(self._argument_binding.runtime.collectives, elsewhere=TrialEnded):
                super()._report_to_hp_search(trial, step, metrics)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        load_placed_weights(self._model_placement.placed(), Path(resume_from_checkpoint))

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        self._model_placement.move_early(model)

    def _remove_unused_columns(self, dataset: Any, description: str | None = None) -> Any:
        kept = super()._remove_unused_columns(dataset, description)
        check_transform(dataset, kept)
        return kept

    def _prepare_input(self, data: Batch) -> Batch:
        return to_device(data, self._argument_binding.runtime.backend)

    def _get_num_items_in_batch(self, batch_samples: list[Batch], device: torch.device) -> torch.Tensor | None:
        """Count on this rank alone, so that each micro-batch's loss is its own mean."""
        may_be_read = self.model_accepts_loss_kwargs or self.label_smoother or overrides(self, "training_step")
        if has_stock_loss(self) and not may_be_read:
            return None
        counts = []
        for batch in batch_samples:
            labels = batch.get("shift_labels", batch.get("labels")) if isinstance(batch, Mapping) else None
            if not isinstance(labels, torch.Tensor):
                return None
            shifts = getattr(self, "_loss_shifts_labels", False) and "shift_labels" not in batch
            counts.append((labels[..., 1:] if shifts else labels).ne(IGNORED).sum())
        if not counts:
            return None
        total, backend = torch.stack(counts).sum(), self._argument_binding.runtime.backend
        return backend.move(total) if device == backend.device else total.to(device)

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        data, strategy = self._trainer_data, self._argument_binding.settings().sampling
        # The argument's name depends on the release.
        by_length = {"train_sampling_strategy": "group_by_length", "group_by_length": True}
        stock = (
            by_length if strategy in ("group_by_length", "batch_rebalance") else {"train_sampling_strategy": strategy}
        )
        with replaced(self.args, **stock):
            sampler = super()._get_train_sampler(*args, **kwargs)
        if strategy == "sequential" and isinstance(sampler, RandomSampler):  # transformers 4.57 has no such strategy.
            return SequentialSampler(sampler.data_source)
        if strategy == "batch_rebalance" and isinstance(sampler, LengthGroupedSampler):
            # The steps are those of a plain shuffle, which the layout splits by length.
            data.example_lengths = [int(tokens) for tokens in sampler.lengths]
            return RandomSampler(data.example_lengths)
        if isinstance(sampler, LengthGroupedSampler):
            # The stock size counts one rank's examples, which would make the order depend on the layout.
            sampler.batch_size = data.step_layout().step_size
        return sampler

    def _get_eval_sampler(self, eval_dataset: Any) -> SequentialSampler | None:
        """Always in order: the stock sampler shuffles the predictions when training groups by length."""
        return None if length(eval_dataset) is None else SequentialSampler(eval_dataset)
