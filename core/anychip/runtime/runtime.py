"""The resolved hardware, for hand-written loops and the Trainer alike."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from anychip.arguments.choices import Choices
from anychip.arguments.keywords import keyword_choices
from anychip.batching import to_device
from anychip.contracts import Backend, Collectives, DataParallelOptions
from anychip.errors import SettingError, warn
from anychip.plan import Plan
from anychip.runtime.loop_checkpoints import LoopCheckpoints
from anychip.runtime.parts import Parts, assemble
from anychip.runtime.placed_model import PlacedModel
from anychip.runtime.updater import Updater
from anychip.runtime.verifying import FirstCalls, announce_verification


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
    ) -> None:
        self._start(keyword_choices(locals(), "Runtime({}=)".format))

    def _start(self, explicit: Choices) -> None:
        self._parts = assemble(explicit)
        self._models: dict[nn.Module, PlacedModel] = {}
        self._updaters: dict[torch.optim.Optimizer, Updater] = {}
        self._checkpoints = LoopCheckpoints(self._parts)
        self._first_calls = FirstCalls(self._parts)
        announce_verification(self._parts)

    @property
    def backend(self) -> Backend:
        return self._parts.backend

    @property
    def device(self) -> torch.device:
        return self._parts.backend.device

    @property
    def precision(self) -> str:
        """The name of the precision in use, which is never "auto"."""
        return self._parts.precision_name

    @property
    def plan(self) -> Plan:
        return self._parts.plan

    @property
    def collectives(self) -> Collectives:
        """Communication among all processes. The calls are the same when there is only one."""
        return self._parts.groups.world

    def prepare(self, *objects: Any) -> Any:
        """Put models, optimizers, data loaders and tensors on this runtime, and return them in the same order.

        A loader's batch stays one step: each process gets its part of it.
        """
        # Models go first, since sharding replaces the parameters that an optimizer holds.
        models = {index: self._prepare_model(o) for index, o in enumerate(objects) if isinstance(o, nn.Module)}
        prepared = [models[index] if index in models else self._prepare(o) for index, o in enumerate(objects)]
        return prepared[0] if len(prepared) == 1 else tuple(prepared)

    def _prepare_model(self, model: nn.Module) -> nn.Module:
        placed = self._models.get(model) or PlacedModel(self._parts, model)
        self._first_calls.watch(placed.model, placed.sharding)
        module = placed.for_training(DataParallelOptions())
        self._models[placed.model] = self._models[module] = placed
        return module

    def _prepare(self, thing: Any) -> Any:
        if isinstance(thing, torch.optim.Optimizer):
            return self._updater(thing).optimizer
        if isinstance(thing, DataLoader):
            return self._parts.share_loader(thing, per_process=False)
        if isinstance(thing, LRScheduler):
            return thing
        if isinstance(thing, torch.Tensor | Mapping | list | tuple):
            return to_device(thing, self.backend)
        raise SettingError(
            f"prepare() was given a {type(thing).__name__}. Give it models, optimizers, DataLoaders or tensors."
        )

    def _updater(self, optimizer: torch.optim.Optimizer) -> Updater:
        if optimizer not in self._updaters:
            self._updaters[optimizer] = Updater(self._parts, self._placed_models(), optimizer)
        return self._updaters[optimizer]

    def _placed_models(self) -> list[PlacedModel]:
        return list(dict.fromkeys(self._models.values()))

    def _placed(self, model: nn.Module) -> PlacedModel:
        if model not in self._models:
            raise SettingError("This runtime has not prepared the model. Call runtime.prepare(model) first.")
        return self._models[model]

    def autocast(self) -> AbstractContextManager[object]:
        """The context for a forward pass."""
        return self._parts.autocast()

    def backward(self, loss: torch.Tensor, *, items: int | torch.Tensor | None = None) -> None:
        """Add to the gradients, as `loss.backward()` would for the whole batch in one process.

        `loss` is a mean over this process's rows, or over the given number of `items`, such as labelled tokens.
        """
        share, group = self._parts.share, self._parts.groups.data
        weight = share.weight
        if share.stale and items is None:
            warn(
                "backward() was called after the prepared loader had ended, so this process's share of the batch is "
                "not known. Iterate over the loader itself, not over a list or cycle made from it."
            )
        if items is not None and group.size > 1:
            counts = group.all_gather_object(0 if share.spare else int(items))
            weight = counts[group.rank] * group.size / max(sum(counts), 1)
        self._parts.backward(loss, weight)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """The context for all but the last forward and backward pass of a step, which saves communication."""
        with ExitStack() as stack:
            for placed in self._placed_models():
                stack.enter_context(placed.no_sync())
            yield

    def step(
        self, optimizer: torch.optim.Optimizer, scheduler: Any = None, *, max_grad_norm: float | None = None
    ) -> torch.Tensor:
        """Clip, update the weights, advance the scheduler and clear the gradients. Returns the gradients' norm.

        If the norm is not finite, the weights do not move; nor does the schedule, unless the device is lazy.
        """
        updater = self._updater(optimizer)
        norm = updater.finish_gradients(updater.optimized(), max_grad_norm)
        self._first_calls.verify(optimizer)
        verdict = updater.judge(norm)
        updater.step(verdict)
        if not verdict.goes_ahead and self._parts.loss_scale is None:
            warn("The gradients are not finite, so the step was skipped.")
        if verdict.goes_ahead and scheduler is not None:
            scheduler.step()
        optimizer.zero_grad()
        self.backend.end_step()
        return norm

    def gather_rows(self, data: Any) -> Any:
        """Join the processes' results for the current batch of a prepared loader: each row once, in order."""
        return self._parts.gather_rows(data)

    def save(
        self,
        folder: str | os.PathLike[str],
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None = None,
        scheduler: Any = None,
        *,
        extra: Mapping[str, Any] | None = None,
        step: int | None = None,
        keep: int | None = None,
    ) -> None:
        """Write a checkpoint that any layout can load. `extra` is any JSON data. Every process calls this.

        With `step` it is `checkpoint-<step>` in the folder, where this run then keeps its newest `keep`.
        """
        path, updater = Path(folder).resolve(), self._updater(optimizer) if optimizer else None
        self._checkpoints.save(path, self._placed(model), updater, scheduler, extra=extra or {}, step=step, keep=keep)

    def load(
        self,
        folder: str | os.PathLike[str],
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None = None,
        scheduler: Any = None,
        *,
        missing_ok: bool = False,
    ) -> dict[str, Any]:
        """Restore a checkpoint, or a folder's newest whole one, with the random generators.

        Returns the `extra` that was saved. With `missing_ok`, finding no checkpoint gives an empty one.
        """
        path, updater = Path(folder).resolve(), self._updater(optimizer) if optimizer else None
        return self._checkpoints.load(path, self._placed(model), updater, scheduler, missing_ok=missing_ok)

    def __repr__(self) -> str:
        return f"<Runtime {self.backend.name!r} on {self.device} in {self.precision}>"


def runtime_for(explicit: Choices) -> Runtime:
    """A runtime whose plan and errors name the arguments that chose it."""
    runtime = Runtime.__new__(Runtime)
    runtime._start(explicit)
    return runtime


def parts_of(runtime: Runtime) -> Parts:
    return runtime._parts
