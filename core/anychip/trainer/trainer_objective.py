"""Presents a Trainer's loss, which a subclass may have replaced, to the engine."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import torch
from torch import nn

from anychip.attributes import replaced
from anychip.batching.prepared_loader import PreparedLoader
from anychip.batching.steps import on_copies
from anychip.batching.tensors import Batch
from anychip.checks.objective import Objective, label_rules_for
from anychip.trainer.compat.base_trainer import BaseTrainer, has_stock_loss, overrides
from anychip.trainer.compat.private_calls import PrivateCalls
from anychip.trainer.modes import is_training
from anychip.trainer.own_counters import restoring_counters
from anychip.trainer.placement import ModelPlacement
from anychip.trainer.side_models import SideModels


@dataclass(kw_only=True)
class TrainerObjective(Objective):
    trainer: BaseTrainer
    side_models: SideModels
    #: The arguments of `prediction_step`.
    prediction_loss_only: bool = True
    ignore_keys: list[str] | None = None

    @classmethod
    def of(cls, trainer: BaseTrainer, placement: ModelPlacement, loader: PreparedLoader) -> "TrainerObjective":
        """The objective of training, from which an evaluation derives its own."""
        own_loss = trainer.compute_loss_func or trainer.label_smoother
        return cls(
            trainer=trainer,
            placed=placement.placed(),
            side_models=placement.side_models,
            other_models=[model for model in placement.side_models.placed if model is not trainer.model],
            optimizer=trainer.optimizer,
            label_names=trainer.label_names,
            label_rules=label_rules_for(trainer.model, custom_loss=not has_stock_loss(trainer)),
            collate=on_copies(getattr(loader, "collate_fn", None)),
            pad_token=getattr(trainer.processing_class, "pad_token_id", None),
            loss_only=not (own_loss or overrides(trainer, "compute_loss") or overrides(trainer, "training_step")),
        )

    @property
    def has_own_prediction_step(self) -> bool:
        """Whether a subclass's `prediction_step` gives the loss that is reported."""
        return not self.training and overrides(self.trainer, "prediction_step")

    def loss(self, model: nn.Module, batch: Batch, device: torch.device) -> torch.Tensor:
        trainer = self.trainer
        if self.has_own_prediction_step:
            return torch.mean(trainer.prediction_step(model, batch, True)[0])  # type: ignore[arg-type]
        with replaced(trainer, model=model), trainer.compute_loss_context_manager():
            items = PrivateCalls(trainer).items_in([batch], device)
            return torch.mean(trainer.compute_loss(model, batch, num_items_in_batch=items))  # type: ignore[arg-type]

    def step_loss(self, batch: Batch) -> torch.Tensor:
        inputs = batch if self.has_own_prediction_step else PrivateCalls(self.trainer).prepare_inputs(batch)
        return self.loss(self.placed.model, inputs, self.placed.backend.device)

    def predictions(self, batch: Batch) -> Batch:
        model = self.placed.model
        return self.trainer.prediction_step(model, batch, self.prediction_loss_only, ignore_keys=self.ignore_keys)

    def set_mode(self, model: nn.Module) -> None:
        if not (self.training and is_training(model)):
            model.train(self.training)

    def autocast(self) -> AbstractContextManager[object]:
        return self.placed.precision.autocast_forward(self.placed.model)

    @contextmanager
    def probing(self) -> Iterator[None]:
        trainer = self.trainer
        with (
            restoring_counters(trainer, but=trainer._stock_attributes),
            replaced(trainer, log=lambda *_, **__: None),
            self.side_models.unaveraged(),
        ):
            yield
