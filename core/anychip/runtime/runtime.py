"""The engine's front end for hand-written loops."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from anychip.arguments.choices import Choices
from anychip.arguments.keywords import keyword_choices
from anychip.batching.cursor import Position
from anychip.batching.prepared_loader import PreparedLoader
from anychip.batching.tensors import Batch, to_device
from anychip.checkpoints.loop_checkpoints import LoopCheckpoints
from anychip.checkpoints.training_state import TrainingState
from anychip.checkpoints.weights import load_placed_weights
from anychip.contracts import Backend, Collectives, DataParallelOptions, Groups, Processes, Request
from anychip.errors import SettingError, warn
from anychip.layout.forward_scope import ForwardScope
from anychip.layout.optimizer_kinds import optimized_weights
from anychip.layout.placed_model import PlacedModel
from anychip.layout.placed_optimizer import PlacedOptimizer, already_placed
from anychip.plan import Plan
from anychip.randomness import set_rng_state
from anychip.runtime.engine import Engine, active_engine, start_engine
from anychip.runtime.loop_model import LoopModel
from anychip.runtime.loop_objective import LossFunction, identity_of
from anychip.runtime.loop_step import LoopStep, StepResult
from anychip.runtime.step.signals import StopSignals
from anychip.runtime.step.skipped_steps import is_past_overflow
from anychip.runtime.step.update import StepVerdict

_MOST_UNREAD_STEPS = 10
#: By their engines' ids. Weak, so that being the active one keeps no model in memory.
_runtimes: WeakValueDictionary[int, Runtime] = WeakValueDictionary()


class Runtime:
    """A backend, a precision and a layout. A keyword left out comes from `ANYCHIP_<KEYWORD>`, then the default."""

    def __init__(
        self,
        backend: str | None = None,
        *,
        precision: str | None = None,
        zero_1: bool | None = None,
        tensor_parallel_size: int | None = None,
        tensor_parallel_plan: Mapping[str, str] | None = None,
        fully_shard: bool | None = None,
        verify: bool | str | None = None,
        speedups: bool | Sequence[str] | None = None,
        backend_options: Mapping[str, Any] | None = None,
        plugin_options: Mapping[str, Mapping[str, Any]] | None = None,
        master_weights: bool | str | None = None,
        shard_group_size: int | None = None,
        offload: bool | str | None = None,
        async_save: bool | None = None,
        pipeline_parallel_size: int | None = None,
        context_parallel_size: int | None = None,
        sequence_parallel: bool | str | None = None,
        kv_size_multiplier: int | None = None,
        shard_vocabulary: bool | str | None = None,
    ) -> None:
        self._start(start_engine(keyword_choices(locals(), "Runtime({}=)".format)))

    def _start(self, engine: Engine) -> None:
        self._engine, _runtimes[id(engine)] = engine, self
        self._checkpoints = LoopCheckpoints(self._engine.mesh)
        #: By the model itself, and by the wrapper that `prepare` returned for it.
        self._models: dict[nn.Module, LoopModel] = {}
        self._steps: dict[Hashable, LoopStep] = {}
        self._unread: list[StepVerdict] = []

    @property
    def backend(self) -> Backend:
        return self._engine.backend

    @property
    def device(self) -> torch.device:
        return self.backend.device

    @property
    def precision(self) -> str:
        """The name of the precision in use, which is never "auto"."""
        return self._engine.precision.name

    @property
    def plan(self) -> Plan:
        return self._engine.plan

    @property
    def collectives(self) -> Collectives:
        """Communication among all ranks. The calls are the same when there is only one."""
        return self._engine.mesh.world

    @property
    def processes(self) -> Processes:
        """This process's rank and the number of ranks, over all machines and on this one."""
        return self._engine.mesh.processes

    @property
    def groups(self) -> Groups:
        """This rank's data, tensor, pipeline and context groups, each with its `rank` and `size`."""
        return self._engine.mesh

    @property
    def request(self) -> Request:
        """The keywords as they were resolved, such as `zero_1`, `fully_shard` and `tensor_parallel_size`."""
        return self._engine.request

    def prepare(self, *objects: Any) -> Any:
        """Put models, optimizers, data loaders and tensors on this runtime, and return them in the same order.

        A loader's batch stays one step: each rank gets its part of it.
        """
        # Models go first, since sharding replaces the parameters that an optimizer holds.
        models = {index: self._prepare_model(o) for index, o in enumerate(objects) if isinstance(o, nn.Module)}
        prepared = [models[index] if index in models else self._prepare(o) for index, o in enumerate(objects)]
        return prepared[0] if len(prepared) == 1 else tuple(prepared)

    def _prepare_model(self, model: nn.Module) -> nn.Module:
        known = self._models.get(model) or LoopModel(self._engine.place_model(model), self._engine.verifier)
        known.placed.stop_training()
        module = known.placed.for_training(DataParallelOptions())
        self._models[known.placed.model] = self._models[module] = known
        return module

    def _prepare(self, thing: object) -> object:
        if isinstance(thing, Optimizer):
            return self._optimizer(thing).optimizer
        if isinstance(thing, LRScheduler | PreparedLoader):
            return thing
        if isinstance(thing, DataLoader):
            return PreparedLoader(thing, self.backend, self._engine.mesh, self._engine.current)
        if isinstance(thing, torch.Tensor | Mapping | list | tuple):
            return to_device(thing, self.backend)
        raise SettingError(
            f"prepare() was given a {type(thing).__name__}. Give it models, optimizers, DataLoaders or tensors."
        )

    def _optimizer(self, optimizer: Optimizer, *more: PlacedModel) -> PlacedOptimizer:
        if not isinstance(optimizer, Optimizer) and not hasattr(optimizer, "param_groups"):
            raise SettingError(f"An optimizer is needed in place of the {type(optimizer).__name__} that was given.")
        models = [each.placed for each in self._loop_models()]
        return already_placed(optimizer, self._engine.mesh) or self._engine.place_optimizer(optimizer, [*more, *models])

    def _model(self, model: nn.Module) -> LoopModel:
        if model not in self._models:
            raise SettingError("This runtime has not prepared the model. Call runtime.prepare(model) first.")
        return self._models[model]

    def _loop_models(self) -> list[LoopModel]:
        return list(dict.fromkeys(self._models.values()))

    def train_step(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        batch: Batch,
        loss_function: LossFunction | None = None,
        *,
        scheduler: Any = None,
        micro_batch_size: int | None = None,
        max_grad_norm: float | None = None,
        auto_find_batch_size: bool = True,
        max_nonfinite_steps: int = 10,
    ) -> StepResult:
        """Take one optimizer step, whose gradient is that of all ranks' batches as one. All ranks call this.

        `loss_function(model, batch)` returns the loss of the micro-batch that it is given; without one the model's
        own loss is used. With `auto_find_batch_size`, a step that runs out of memory is redone in smaller ones.
        """
        for name, size in {"micro_batch_size": micro_batch_size, "max_nonfinite_steps": max_nonfinite_steps}.items():
            if size is not None and not (isinstance(size, int) and size >= 1):
                raise SettingError(f"{name} is {size!r}. Give a whole number, 1 or more.")
        known, placed_optimizer = self._model(model), self._optimizer(optimizer)
        others = [each for each in self._loop_models() if each is not known]
        key = (known, optimizer, identity_of(loss_function), auto_find_batch_size, max_nonfinite_steps)
        if key not in self._steps:
            self._steps[key] = LoopStep(
                self._engine,
                known,
                placed_optimizer,
                [each.placed.model for each in others],
                has_own_loss=loss_function is not None,
                retries=auto_find_batch_size,
                max_nonfinite_steps=max_nonfinite_steps,
            )
        self._warn_if_stale("train_step")
        with self._running():
            verdict = self._steps[key].run(batch, loss_function, micro_batch_size, max_grad_norm)
        if scheduler is not None and (verdict is None or verdict.goes_ahead):
            scheduler.step()
        return StepResult(*(torch.full((2,), torch.nan) if verdict is None else verdict.values))

    def autocast(self) -> AbstractContextManager[object]:
        """The context for a forward pass."""
        return ForwardScope(self._forward_pass)

    @contextmanager
    def _forward_pass(self) -> Iterator[None]:
        for model in self._loop_models():
            model.begin_step()
        with self._running(), self._engine.precision.autocast():
            yield

    @contextmanager
    def _running(self) -> Iterator[None]:
        with ExitStack() as stack:
            for model in self._loop_models():
                stack.enter_context(model.placed.running())
            yield

    def backward(self, loss: torch.Tensor, *, items: int | torch.Tensor | None = None) -> None:
        """Add to the gradients, as `loss.backward()` would for the full batch in one process.

        `loss` is a mean over this rank's examples, or over the given number of `items`, such as labelled tokens.
        """
        current, group = self._engine.current, self._engine.mesh.data
        weight = current.weight
        if items is None:
            self._warn_if_stale("backward")
        elif group.size > 1:
            counts = group.all_gather_object(0 if current.is_filler else int(items))
            weight = counts[group.rank] * group.size / max(sum(counts), 1)
        with self._running():  # Activation checkpointing runs the model again.
            self._engine.backward(loss, weight)

    def _warn_if_stale(self, call: str) -> None:
        if self._engine.current.is_stale:
            warn(
                f"{call}() was called after the prepared loader had ended, so this rank's part of the batch is not "
                "known. Iterate over the loader itself, not over a list or cycle made from it."
            )

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """The context for all but the last forward and backward pass of a step, which saves communication."""
        with ExitStack() as stack:
            for model in self._loop_models():
                stack.enter_context(model.placed.no_sync())
            yield

    def step(self, optimizer: Optimizer, scheduler: Any = None, *, max_grad_norm: float | None = None) -> torch.Tensor:
        """Clip, update the weights, advance the scheduler and clear the gradients. Returns the gradients' norm.

        If the norm is not finite, no weight or buffer changes; nor does the schedule, unless the device is lazy.
        """
        placed, models = self._optimizer(optimizer), self._loop_models()
        updater = self._engine.updater(placed)
        norm = updater.finish_gradients(list(dict.fromkeys(optimized_weights(optimizer))), max_grad_norm)
        for model in models:
            if model.placed in placed.models:
                model.verify(optimizer, self.plan)
        verdict = updater.judge(norm)
        updater.apply(verdict, [model.statistics for model in models])
        if self._has_skipped(verdict) and is_past_overflow(self._engine.precision.loss_scale):
            placed.spoilt.stop_if_any()
            warn("The gradients are not finite, so the step was skipped.")
        if verdict.goes_ahead and scheduler is not None:
            scheduler.step()
        optimizer.zero_grad()
        for model in models:
            model.end_step()
        self.backend.end_step()
        return norm

    def _has_skipped(self, verdict: StepVerdict) -> bool:
        """A lazy device is asked only now and then, and about the steps before this one, which it has run."""
        if verdict.is_read or not self.backend.capabilities.real_results:
            return not verdict.goes_ahead
        if len(self._unread) < _MOST_UNREAD_STEPS:
            self._unread.append(verdict)
            return False
        earlier, self._unread = self._unread, [verdict]
        return not all(each.values.cpu().isfinite().all() for each in earlier)

    def gather_rows(self, data: Batch) -> Batch:
        """Join the ranks' results for the current batch of a prepared loader: each example once, in order."""
        return self._engine.current.gather(data, self._engine.mesh.data)

    @contextmanager
    def catch_signals(self) -> Iterator[StopSignals]:
        """A context that holds SIGTERM and Ctrl-C back, so that the loop can save before it exits."""
        with StopSignals(self.collectives).listening() as signals:
            try:
                yield signals
            finally:  # A signal that was held back may now end the process.
                self._checkpoints.wait_for_own_thread()

    def save(
        self,
        folder: str | os.PathLike[str],
        model: nn.Module,
        optimizer: Optimizer | None = None,
        scheduler: Any = None,
        *,
        loader: PreparedLoader | None = None,
        extra: Mapping[str, Any] | None = None,
        step: int | None = None,
        keep: int | None = None,
    ) -> None:
        """Write a checkpoint that any layout can load. `extra` is any JSON data. All ranks call this.

        With `loader` it records the place after the latest batch. With `step` it is `checkpoint-<step>` in the
        folder, where this run then keeps its newest `keep`.
        """
        state = self._training_state(model, optimizer, scheduler, loader)
        record: dict[str, object] = {"extra": dict(extra or {})}
        if model in self._models:
            record["rows_that_fit"] = self._models[model].examples_that_fit
        if loader is not None:
            record.update(position=dataclasses.asdict(loader.cursor.position), step_rows=loader.layout.step_size)
        in_background = self._engine.request.async_save
        self._checkpoints.save(Path(folder).resolve(), state, record, step, keep, in_background=in_background)

    def wait_for_save(self) -> None:
        """With `async_save`, wait until the latest checkpoint is complete, and raise its error. All ranks call this."""
        self._checkpoints.wait()

    def load(
        self,
        folder: str | os.PathLike[str],
        model: nn.Module,
        optimizer: Optimizer | None = None,
        scheduler: Any = None,
        *,
        loader: PreparedLoader | None = None,
        missing_ok: bool = False,
    ) -> dict[str, Any]:
        """Restore a checkpoint, or a folder's newest complete one, with the random generators. All ranks call this.

        Returns the `extra` that was saved, which with `missing_ok` is empty if there is no checkpoint. The next pass
        over `loader` goes on from the saved place.
        """
        state = self._training_state(model, optimizer, scheduler, loader)
        if (opened := self._checkpoints.open(Path(folder).resolve(), missing_ok)) is None:
            return {}
        manifest = opened.manifest or {}
        load_placed_weights(state.model, opened.folder)
        if generators := state.restore(opened.folder):
            set_rng_state(generators, self.backend)
        if model in self._models:
            self._models[model].examples_that_fit.update(manifest.get("rows_that_fit", {}))
            self._models[model].statistics.remember(is_current=False)
        if loader is not None and not {"extra", "position"} <= manifest.keys():
            warn(f"{opened.folder} was saved without loader=, so the data is read from its start.")
        elif loader is not None:
            if (saved := manifest["step_rows"]) != loader.layout.step_size:
                warn(f"On resuming, a batch had {saved} examples and has {loader.layout.step_size} now.")
            loader.resume(Position(**manifest["position"]), generators)
        return dict(manifest.get("extra", {}))

    def _training_state(
        self, model: nn.Module, optimizer: Optimizer | None, scheduler: Any, loader: PreparedLoader | None
    ) -> TrainingState:
        if loader is not None and not isinstance(loader, PreparedLoader):
            raise SettingError("This runtime has not prepared the loader. Pass what runtime.prepare(loader) returned.")
        is_a_trainers = model in self._engine.trainer_models and model not in self._models
        placed = self._engine.as_it_is(model) if is_a_trainers else self._model(model).placed
        cursor = None if loader is None else loader.cursor
        return TrainingState(placed, self._optimizer(optimizer, placed) if optimizer else None, scheduler, cursor)

    def __repr__(self) -> str:
        return f"<Runtime {self.backend.name!r} on {self.device} in {self.precision}>"


def runtime_for(explicit: Choices) -> Runtime:
    """Make a runtime whose plan and errors name the arguments that chose it."""
    return _runtime_on(start_engine(explicit))


def active_runtime() -> Runtime:
    """The `Runtime` that was last created or used by a Trainer. Before there is one, this creates `Runtime()`."""
    engine = active_engine()
    return _runtimes.get(id(engine)) or _runtime_on(engine)


def _runtime_on(engine: Engine) -> Runtime:
    runtime = Runtime.__new__(Runtime)
    runtime._start(engine)
    return runtime


def engine_of(runtime: Runtime) -> Engine:
    return runtime._engine
