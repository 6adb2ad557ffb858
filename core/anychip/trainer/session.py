"""One Trainer's side of a runtime: its arguments as read, its plan, and its model as placed."""

import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader

from anychip.arguments.renamed import translate
from anychip.arguments.settings import NAMES, Settings, read_settings, training_values
from anychip.batching import SharedLoader, StepLayout
from anychip.checkpoints import files
from anychip.plan import Plan
from anychip.runtime.placed_model import PlacedModel
from anychip.runtime.processes import require_agreement
from anychip.runtime.runtime import Runtime, parts_of
from anychip.trainer.binding import bind, choose_runtime
from anychip.trainer.data_checks import CheckedCollator, LabelCheck
from anychip.trainer.upstream import Private


class Session:
    def __init__(self, trainer: Any, args: Any, given: Runtime | None, *, passed_tokenizer: bool) -> None:
        self.trainer = trainer
        self.private = Private(trainer)
        self._given = given
        self._passed_tokenizer = passed_tokenizer
        self._runtime: Runtime | None = None
        self._placed: PlacedModel | None = None
        #: The rows of a step in the checkpoint being resumed, which win over the arguments.
        self.resumed_step_rows: int | None = None
        self.read_arguments(args)

    def read_arguments(self, args: Any) -> None:
        """Called again for each `train()`, since scripts change their arguments after building the Trainer."""
        notes = Plan()
        if self._passed_tokenizer:
            notes.record("tokenizer", "given", "translated to processing_class")
        for name, (value, outcome) in translate(args).items():
            notes.record(name, value if isinstance(value, str | int | float) else repr(value), outcome)
        runtime = choose_runtime(args, self._given, self._runtime, notes)
        if runtime is not self._runtime:
            self._placed = None
        self._runtime = self.runtime = runtime
        self.parts = parts_of(runtime)
        self.plan = Plan(extends=runtime.plan)
        for topic, decision in notes.items():
            self.plan.record(topic, decision.value, decision.reason)
        bind(args, self.parts)
        world = self.parts.groups.world
        if world.size > 1:
            vars(args).update(world.broadcast_object({n: getattr(args, n) for n in NAMES if hasattr(args, n)}))
            require_agreement(world, training_values(args))
        self._args = args
        self.resumed_step_rows = None
        self.record_step_layout(self.step_layout())

    def settings(self) -> Settings:
        return read_settings(self._args, self.parts.choices, self.parts.groups.data.size)

    def step_layout(self, piece_rows: int | None = None, drop_last: bool = False) -> StepLayout:
        settings, processes = self.settings(), self.parts.groups.data.size
        piece_rows = piece_rows or settings.piece_rows
        asked = settings.effective_batch_size or piece_rows * settings.accumulation * processes
        return StepLayout(
            step_rows=self.resumed_step_rows or asked,
            piece_rows=piece_rows,
            processes=processes,
            drop_last=drop_last,
        )

    def record_step_layout(self, layout: StepLayout) -> None:
        settings = self.settings()
        pieces = f"{layout.piece_rows} per device x {layout.accumulation} accumulated x {layout.processes} processes"
        asked = settings.effective_batch_size or layout.piece_rows * settings.accumulation * layout.processes
        if layout.step_rows != asked:
            reason = f"kept from the checkpoint, though the arguments give {asked}; at most {pieces}"
            warnings.warn(f"The resumed run keeps its {layout.step_rows} rows a step, not {asked}.", stacklevel=2)
        else:
            reason = f"chosen by effective_batch_size; at most {pieces}" if settings.effective_batch_size else pieces
        self.plan.record("rows per step", layout.step_rows, reason)

    def notify(self, event: str) -> None:
        trainer = self.trainer
        trainer.control = getattr(trainer.callback_handler, event)(trainer.args, trainer.state, trainer.control)

    def place_early(self, model: nn.Module) -> None:
        """Scripts expect the model on its device once the Trainer exists. One to be sharded might not fit."""
        if self.parts.new_model_parallel is None and not hasattr(model, "hf_device_map"):
            self.parts.backend.place(model)

    def placed(self) -> PlacedModel:
        """The model on the layout. The first time, all processes must ask together."""
        model = self.trainer.model
        if self._placed is None or self._placed.model is not model:
            self._placed = PlacedModel(self.parts, model)
            if self.has_half_precision_weights():
                advice = "as the model was loaded; small updates round away, which dtype=torch.float32 avoids"
                self.plan.record("weights", "half precision", advice)
        return self._placed

    def has_half_precision_weights(self) -> bool:
        return any(weight.dtype in (torch.float16, torch.bfloat16) for weight in self.trainer.model.parameters())

    def load_weights(self, folder: Path) -> None:
        with self.placed().accepting_whole_weights():
            files.load_weights(self.trainer.model, folder)

    def has_stock_loss(self) -> bool:
        """Whether transformers' own code computes the loss, so that its conventions for labels hold."""
        trainer = self.trainer
        model = trainer.model.get_base_model() if hasattr(trainer.model, "get_base_model") else trainer.model
        return (
            trainer.compute_loss_func is None
            and getattr(trainer.compute_loss, "__func__", None) is transformers.Trainer.compute_loss
            and type(model).forward.__module__.startswith("transformers.")
        )

    def label_check(self) -> LabelCheck:
        return LabelCheck.for_model(self.trainer.model, self.trainer.label_names, self.has_stock_loss())

    def share_loader(self, loader: Any, *, seeded: bool) -> SharedLoader:
        """`seeded` gives a shuffling loader the order that `Accelerator.prepare` would."""
        settings = self.settings()
        seed = torch.initial_seed() if settings.data_seed is None else settings.data_seed
        return self.parts.share_loader(
            loader,
            per_process=True,
            seed=seed if seeded and settings.seedable_sampler else None,
            split_stream=False if settings.dispatch_batches else None,
            collate=CheckedCollator(loader.collate_fn, self.label_check()) if isinstance(loader, DataLoader) else None,
        )
