"""One Trainer's side of a runtime: its arguments as read, its plan, and its model as placed."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader

from anychip.arguments.renamed import translate
from anychip.arguments.settings import NAMES, Settings, read_settings, training_values
from anychip.batching import SharedLoader, StepLayout
from anychip.batching.padding import Padding
from anychip.checkpoints import files
from anychip.plan import Plan
from anychip.runtime.placed_model import PlacedModel
from anychip.runtime.processes import require_agreement
from anychip.runtime.runtime import Runtime, parts_of
from anychip.trainer.binding import bind, choose_runtime
from anychip.trainer.data_checks import CheckedCollator, LabelCheck
from anychip.trainer.memory import is_out_of_memory, outside_a_pass
from anychip.trainer.stopping import Stop
from anychip.trainer.upstream import Private


class Session:
    def __init__(
        self, trainer: Any, args: Any, given: Runtime | None, *, passed_tokenizer: bool, passed_optimizer: bool
    ) -> None:
        self.trainer = trainer
        self.private = Private(trainer)
        self._given = given
        self._passed_tokenizer = passed_tokenizer
        self._passed_optimizer = passed_optimizer
        self._runtime: Runtime | None = None
        self._placed: PlacedModel | None = None
        #: The rows of a step in the checkpoint being resumed, which win over the arguments.
        self.resumed_step_rows: int | None = None
        #: For "training" and "evaluation", once more rows have run out of memory.
        self.rows_that_fit: dict[str, int] = {}
        self.stop = Stop()
        #: Of the speed-ups in evaluation, for each way to evaluate the model in hand.
        self.evaluation_verdicts: dict[str, Any] = {}
        self._loaders: WeakSet[SharedLoader] = WeakSet()
        self.read_arguments(args)

    def read_arguments(self, args: Any, *, keep_plan: bool = False) -> None:
        """Called again for each run, since scripts change their arguments after building the Trainer."""
        notes = Plan()
        if self._passed_tokenizer:
            notes.record("tokenizer", "given", "translated to processing_class")
        for name, (value, outcome) in translate(args).items():
            notes.record(name, value if isinstance(value, str | int | float) else repr(value), outcome)
        runtime = choose_runtime(args, self._given, self._runtime, notes)
        if runtime is not self._runtime:
            self._placed, keep_plan = None, False
        self._runtime = self.runtime = runtime
        self.parts = parts_of(runtime)
        if not keep_plan:
            self.plan = Plan(extends=runtime.plan)
        for topic, decision in notes.items():
            self.plan.record(topic, decision.value, decision.reason)
        bind(args, self.parts)
        world = self.parts.groups.world
        if world.size > 1:
            vars(args).update(world.broadcast_object({n: getattr(args, n) for n in NAMES if hasattr(args, n)}))
            require_agreement(world, training_values(args))
        self._args = args
        if not keep_plan:
            self.resumed_step_rows = None
            self.record_step_layout(self.step_layout())

    def settings(self) -> Settings:
        return read_settings(self._args, self.parts.choices, self.parts.groups.data.size)

    def step_layout(self, piece_rows: int | None = None, drop_last: bool = False) -> StepLayout:
        processes = self.parts.groups.data.size
        piece_rows = piece_rows or self.settings().piece_rows
        asked = self._asked_step_rows(piece_rows)
        return StepLayout(
            step_rows=self.resumed_step_rows or asked,
            piece_rows=piece_rows,
            processes=processes,
            drop_last=drop_last,
        )

    def _asked_step_rows(self, piece_rows: int) -> int:
        settings, parts = self.settings(), self.parts
        devices = parts.groups.data.size if parts.processes.size > 1 else parts.backend.capabilities.stock_devices
        return settings.effective_batch_size or piece_rows * settings.accumulation * devices

    def record_step_layout(self, layout: StepLayout) -> None:
        settings = self.settings()
        pieces = f"{layout.piece_rows} per device x {layout.accumulation} accumulated x {layout.processes} processes"
        asked = self._asked_step_rows(layout.piece_rows)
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
        """Scripts expect the model on its device once the Trainer exists. But one that is to be sharded might not
        fit, and an optimizer that was made for it must follow its weights there.
        """
        if self.parts.new_model_parallel is None and not self._passed_optimizer:
            self.parts.place(model)

    def placed(self) -> PlacedModel:
        """The model on the layout. The first time, all processes must ask together."""
        model = self.trainer.model
        if self._placed is None or self._placed.model is not model:
            self._placed, self.evaluation_verdicts = PlacedModel(self.parts, model), {}
            if self.has_half_precision_weights():
                advice = "as the model was loaded; small updates round away, which dtype=torch.float32 avoids"
                self.plan.record("weights", "half precision", advice)
        return self._placed

    @contextmanager
    def running(self) -> Iterator[None]:
        """The backend's context for training or evaluation."""
        try:
            with self.parts.backend.running(self.trainer.model):
                yield
        except Exception as error:
            if is_out_of_memory(self, error):
                raise outside_a_pass(self, error) from error
            raise

    def wanted_padding(self, rows: int) -> Padding:
        return Padding.wanted_by(self.parts.backend.capabilities, getattr(self.trainer.model, "config", None), rows)

    def has_half_precision_weights(self) -> bool:
        return any(weight.dtype in (torch.float16, torch.bfloat16) for weight in self.trainer.model.parameters())

    def load_weights(self, folder: Path) -> None:
        with self.placed().accepting_whole_weights():
            files.load_weights(self.trainer.model, folder)
        self.parts.backend.end_step()

    def overrides(self, method: str) -> bool:
        return getattr(getattr(self.trainer, method), "__func__", None) is not getattr(transformers.Trainer, method)

    def base_model(self) -> nn.Module:
        """The model inside any PEFT wrapper."""
        model: nn.Module = getattr(self.trainer.model, "get_base_model", lambda: self.trainer.model)()
        return model

    def has_stock_model(self) -> bool:
        """Whether the model is transformers' own, so that its conventions for labels hold."""
        return type(self.base_model()).forward.__module__.startswith("transformers.")

    def label_check(self) -> LabelCheck:
        own_loss = self.trainer.compute_loss_func is not None or self.overrides("compute_loss")
        return LabelCheck.for_model(
            self.base_model(), self.trainer.label_names, self.has_stock_model() and not own_loss
        )

    def share_loader(self, loader: Any, *, seeded: bool) -> SharedLoader:
        """`seeded` gives a shuffling loader the order that `Accelerator.prepare` would."""
        settings = self.settings()
        seed = torch.initial_seed() if settings.data_seed is None else settings.data_seed
        shared = self.parts.share_loader(
            loader,
            per_process=True,
            seed=seed if seeded and settings.seedable_sampler else None,
            split_stream=False if settings.dispatch_batches else None,
            collate=CheckedCollator(loader.collate_fn, self.label_check()) if isinstance(loader, DataLoader) else None,
        )
        self._loaders.add(shared)
        return shared

    def stop_workers(self) -> None:
        """Left to the garbage collector, each would hold up some later moment for seconds."""
        for loader in self._loaders:
            loader.stop_workers()
