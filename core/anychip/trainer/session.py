"""One Trainer's side of a runtime: its arguments as read, its plan, and its model as placed."""

import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader
from transformers.debug_utils import DebugUnderflowOverflow

from anychip.arguments.choices import refuse
from anychip.arguments.fields import field_notes
from anychip.arguments.renamed import translate
from anychip.arguments.settings import NAMES, Settings, read_settings, training_values
from anychip.attributes import replaced
from anychip.batching import SharedLoader, StepLayout
from anychip.batching.balanced import BalancedLayout
from anychip.batching.padding import Padding
from anychip.checkpoints import files
from anychip.errors import warn
from anychip.plan import Plan
from anychip.randomness import restoring_rng
from anychip.runtime.placed_model import PlacedModel
from anychip.runtime.processes import require_agreement
from anychip.runtime.runtime import Runtime, parts_of
from anychip.trainer import regrouped, reporting
from anychip.trainer.binding import ProcessState, bind, choose_runtime, portable_copy, vendor_arguments
from anychip.trainer.data_checks import CheckedCollator, LabelCheck
from anychip.trainer.memory import is_out_of_memory, outside_a_pass
from anychip.trainer.mixed_precision import autocast_forward
from anychip.trainer.own_counters import restoring_counters
from anychip.trainer.shuffling import with_stock_order
from anychip.trainer.stopping import Stop
from anychip.trainer.upstream import Private, tell_accelerate


def _require_saving_from_a_state_dict(model: nn.Module) -> None:
    """Else the run would fail at its first checkpoint."""
    if (save := getattr(type(model), "save_pretrained", None)) is None:
        return
    parameters = inspect.signature(save).parameters
    if "state_dict" not in parameters and not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        raise refuse(
            f"Sharding a {type(model).__name__}, whose save_pretrained cannot be given the whole weights,",
            "Use zero_1=True in place of fully_shard or tensor_parallel_size.",
        )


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
        #: The arguments that differ from that checkpoint's, and whether its value is the one in force.
        self.changed_on_resume: dict[str, bool] = {}
        #: For "training" and "evaluation", once more rows have run out of memory.
        self.rows_that_fit: dict[str, int] = {}
        self.stop = Stop()
        self._loaders: WeakSet[SharedLoader] = WeakSet()
        #: Each row's length, once the sampler has found them for a balanced layout.
        self.row_lengths: list[int] | None = None
        #: Models that a subclass has prepared beside the trained one, such as a reference or a teacher.
        self.other_models: list[nn.Module] = []
        #: The Trainer's attributes that are not a subclass's own.
        self.stock_attributes: set[str] = set()
        self._plan_is_reported = False
        self.read_arguments(args)

    def read_arguments(self, args: Any, *, keep_plan: bool = False) -> None:
        """Called again for each run, since scripts change their arguments after building the Trainer."""
        notes = Plan()
        if self._passed_tokenizer:
            notes.record("tokenizer", "given", "translated to processing_class")
        outcomes = translate(args) | field_notes(args, vendor_arguments())
        if isinstance(state := vars(args).get("distributed_state"), ProcessState) and state.use_distributed:
            outcomes.pop("average_tokens_across_devices", None)  # Binding turns it off.
        for name, (value, outcome) in outcomes.items():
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
        if self.trainer._tells_accelerate:
            tell_accelerate(self.parts.processes, self.parts.backend.device)
        world = self.parts.groups.world
        if world.size > 1:
            vars(args).update(world.broadcast_object({n: getattr(args, n) for n in NAMES if hasattr(args, n)}))
            require_agreement(world, training_values(args))
        self._args = args
        if not keep_plan:
            self.resumed_step_rows = self.row_lengths = None
            self.changed_on_resume = {}
            self.record_step_layout(self.step_layout())

    def settings(self) -> Settings:
        return read_settings(self._args, self.parts.choices, self.parts.groups.data.size)

    def step_layout(self, piece_rows: int | None = None, drop_last: bool = False) -> StepLayout:
        processes = self.parts.groups.data.size
        piece_rows = piece_rows or self.settings().piece_rows
        asked = self._asked_step_rows(piece_rows)
        layout = StepLayout(
            step_rows=self.resumed_step_rows or asked,
            piece_rows=piece_rows,
            processes=processes,
            drop_last=drop_last,
        )
        return layout if self.row_lengths is None else BalancedLayout(**vars(layout), lengths=self.row_lengths)

    def sampling(self, strategy: str) -> AbstractContextManager[None]:
        """Has the stock Trainer choose its sampler by this strategy, under either of the argument's names."""
        older = {"group_by_length": True} if strategy == "group_by_length" else {}
        return replaced(self._args, train_sampling_strategy=strategy, **older)

    def _asked_step_rows(self, piece_rows: int) -> int:
        settings, parts = self.settings(), self.parts
        devices = parts.groups.data.size if parts.processes.size > 1 else parts.backend.capabilities.stock_devices
        # The stock Trainer gives a model that has spread itself over the devices one batch, not one for each.
        spread = len(set(getattr(getattr(self.trainer, "model", None), "hf_device_map", {}).values())) > 1
        devices = 1 if spread and parts.processes.size == 1 else devices
        return settings.effective_batch_size or piece_rows * settings.accumulation * devices

    def record_step_layout(self, layout: StepLayout) -> None:
        settings = self.settings()
        pieces = f"{layout.piece_rows} per device x {layout.accumulation} accumulated x {layout.processes} processes"
        asked = self._asked_step_rows(layout.piece_rows)
        if layout.step_rows != asked:
            reason = f"kept from the checkpoint, though the arguments give {asked}; at most {pieces}"
            self.changed_on_resume["effective_batch_size"] = True
            warn(f"The resumed run keeps its {layout.step_rows} rows a step, not {asked}.")
        else:
            reason = f"chosen by effective_batch_size; at most {pieces}" if settings.effective_batch_size else pieces
        self.plan.record("rows per step", layout.step_rows, reason)
        if isinstance(layout, BalancedLayout):
            self.plan.record("pieces", "by length", "batch_rebalance: a piece of short rows holds more than the rest")

    def notify(self, event: str) -> None:
        trainer = self.trainer
        if event == "on_pre_optimizer_step":
            trainer.accelerator.gradients_are_final = True
        trainer.control = getattr(trainer.callback_handler, event)(trainer.args, trainer.state, trainer.control)
        # The first step makes the last of the plan's decisions.
        if event == "on_step_end" and not self._plan_is_reported:
            self._plan_is_reported = True
            if self.parts.processes.rank == 0 and self.parts.backend.capabilities.real_results:
                reporting.report_plan(self.plan, trainer.callback_handler.callbacks, trainer.state.global_step)

    def direct_trackers(self) -> None:
        reporting.direct_tensorboard(self.trainer.callback_handler.callbacks, self.settings().logging_dir)

    def begin_run(self) -> None:
        self._plan_is_reported = False
        self.direct_trackers()
        # transformers 4.57 does this in the loop that we replace.
        if "underflow_overflow" in self._args.debug and transformers.__version__.startswith("4."):
            DebugUnderflowOverflow(self.trainer.model)

    @contextmanager
    def on_trial(self) -> Iterator[None]:
        """Around a trial of the loss, which must leave no trace in the Trainer."""
        silent = replaced(self.trainer, log=lambda *_, **__: None)
        with restoring_counters(self.trainer, but=self.stock_attributes), silent:
            yield
        # A loss may have weights of its own, outside the model.
        for group in getattr(self.trainer.optimizer, "param_groups", ()):
            for weight in group["params"]:
                weight.grad = None

    def collated_again(self, batches: list[Any], *, training: bool) -> Any:
        """A few rows to try the loss on, if these batches cannot be cut. All processes call this together."""
        everyone = self.parts.groups.data.all_gather_object(regrouped.remembered_rows(batches))
        if not (rows := [row for theirs in everyone for row in theirs]):
            return None
        handler = self.trainer.callback_handler
        with restoring_rng():
            again = regrouped.collated_again(
                rows, (handler.train_dataloader if training else handler.eval_dataloader).collate_fn
            )
        return self.parts.groups.world.broadcast_object(again)

    def saving_arguments(self) -> AbstractContextManager[None]:
        """While the stock Trainer pickles its arguments."""
        return replaced(self.trainer, args=portable_copy(self.trainer.args))

    def forget_model(self) -> None:
        self._placed = None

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
            if self.parts.new_model_parallel is not None:
                _require_saving_from_a_state_dict(model)
            self._placed = PlacedModel(self.parts, model)
            if self.has_half_precision_weights():
                advice = "as the model was loaded; small updates round away, which dtype=torch.float32 avoids"
                self.plan.record("weights", "half precision", advice)
        return self._placed

    @contextmanager
    def running(self) -> Iterator[None]:
        """The backend's context for training or evaluation."""
        try:
            with self.parts.backend.running(self.trainer.model), ExitStack() as casts:
                for model in self.other_models:
                    casts.enter_context(autocast_forward(model, self.parts))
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
        classes = (cls for cls in type(self.trainer).__mro__ if cls is not transformers.Trainer)
        theirs = (cls for cls in classes if not cls.__module__.startswith("anychip."))
        return any(method in vars(owner) for owner in (self.trainer, *theirs))

    def base_model(self) -> nn.Module:
        """The model inside any PEFT wrapper."""
        model: nn.Module = getattr(self.trainer.model, "get_base_model", lambda: self.trainer.model)()
        return model

    def has_stock_model(self) -> bool:
        """Whether the model is transformers' own, so that its conventions for labels hold."""
        return type(self.base_model()).forward.__module__.startswith("transformers.")

    def has_stock_loss(self) -> bool:
        return self.has_stock_model() and self.trainer.compute_loss_func is None and not self.overrides("compute_loss")

    def label_check(self) -> LabelCheck:
        return LabelCheck.for_model(self.base_model(), self.trainer.label_names, self.has_stock_loss())

    def share_loader(self, loader: Any, *, seeded: bool) -> SharedLoader:
        """`seeded` gives a shuffling loader the order that `Accelerator.prepare` would."""
        settings = self.settings()
        seed = torch.initial_seed() if settings.data_seed is None else settings.data_seed
        reseeds, collate = seeded and settings.seedable_sampler, None
        if isinstance(loader, DataLoader):
            loader = with_stock_order(loader, seed if reseeds else None)
            collate = regrouped.RememberingCollator(CheckedCollator(loader.collate_fn, self.label_check()))
        shared = self.parts.share_loader(
            loader,
            per_process=True,
            seed=seed if reseeds else None,
            split_stream=False if settings.dispatch_batches else None,
            collate=collate,
        )
        self._loaders.add(shared)
        return shared

    def stop_workers(self) -> None:
        """Left to the garbage collector, each would hold up some later moment for seconds."""
        for loader in self._loaders:
            loader.stop_workers()
