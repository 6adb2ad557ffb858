"""A model on the runtime's device and layout."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from anychip.checkpoints.optimizer_state import scatter_state
from anychip.checks.verification import remember_structure
from anychip.contracts import DataParallel, DataParallelOptions, ModelParallel
from anychip.errors import SettingError
from anychip.portable.buckets import in_buckets
from anychip.runtime.parts import Parts
from anychip.runtime.processes import require_agreement
from anychip.runtime.verifying import wants_verification

# Sharding outlives a runtime, so a sharded model carries its layout and the means to undo it.
_SHARDING = "_anychip_sharding"
# Placing may replace a parameter that an optimizer holds, so the old one points to the new.
_SUCCESSOR = "_anychip_successor"


@dataclass
class _Passes:
    """What has gone through the data-parallel wrapper in this step."""

    accumulating: bool = False
    averaged: bool = False


def _note_pass(passes: _Passes, *_: object) -> None:
    if torch.is_grad_enabled():
        passes.averaged = not passes.accumulating


class PlacedModel:
    def __init__(self, parts: Parts, model: nn.Module) -> None:
        self.model = model
        self._parts = parts
        self._data_parallel: DataParallel | None = None
        self._wrapped: set[torch.Tensor] = set()
        self._passes = _Passes()
        before = dict(model.named_parameters())
        self.sharding = self._place()
        for name, weight in model.named_parameters():
            if before.get(name, weight) is not weight:
                setattr(before[name], _SUCCESSOR, weight)

    def _place(self) -> ModelParallel:
        parts, model = self._parts, self.model
        layout = (parts.groups.tensor.size, parts.request.fully_shard) if parts.new_model_parallel else None
        if is_sharded(model):
            earlier: tuple[object, ModelParallel] = getattr(model, _SHARDING)
            if earlier[0] != layout:
                raise SettingError(
                    "This model is already sharded in another layout. Save it, and load it again for this one."
                )
            return earlier[1]
        self._start_from_equal_weights()
        if parts.new_model_parallel is None:
            parts.place(model)
            return ModelParallel()
        if any(config.is_prompt_learning for config in getattr(model, "peft_config", {}).values()):
            raise SettingError(
                "PEFT cannot save a learnt prompt or prefix from a sharded model. Use LoRA, or drop fully_shard and "
                "tensor_parallel_size."
            )
        parts.narrow(model)
        if wants_verification(parts):
            remember_structure(model)
        sharding = parts.new_model_parallel()
        sharding.shard(model)
        setattr(model, _SHARDING, (layout, sharding))
        for module in model.modules():
            if hasattr(type(module), "save_pretrained"):
                vars(module)["save_pretrained"] = partial(_save_only_whole, module.save_pretrained)
        return sharding

    def _start_from_equal_weights(self) -> None:
        """A new head is random, and a script may seed each process differently."""
        world = self._parts.groups.world
        if world.size == 1:
            return
        weights = list(self.model.parameters())
        shapes = repr([(tuple(weight.shape), weight.dtype, weight.requires_grad) for weight in weights])
        digest = hashlib.sha256(shapes.encode()).hexdigest()[:8]
        require_agreement(world, {"the model": f"{sum(w.numel() for w in weights):,} parameters (shapes {digest})"})
        if hasattr(config := getattr(self.model, "config", None), "to_dict"):
            settings = config.to_dict().items()  # type: ignore[union-attr]
            require_agreement(world, {f"config.{k}": repr(v) for k, v in settings if "_name_or_path" not in f"{k}{v}"})
        # Under `accelerate launch --use_fsdp`, only the first process loads the weights.
        for weight in weights:
            if weight.is_meta and world.rank > 0:
                empty = nn.Parameter(torch.empty_like(weight, device="cpu"), weight.requires_grad)
                torch.utils.swap_tensors(weight, empty)
        in_buckets([*weights, *self.model.buffers()], world.broadcast)
        self._parts.backend.end_step()

    def follow(self, optimizer: torch.optim.Optimizer) -> None:
        """Point an optimizer that was made before the model was placed at the weights as they are now."""
        names = {weight: name for name, weight in self.model.named_parameters()}
        for group in optimizer.param_groups:
            for index, old in enumerate(group["params"]):
                if (new := getattr(old, _SUCCESSOR, None)) in names:
                    group["params"][index] = new
                    if old in optimizer.state:
                        optimizer.state[new] = scatter_state(self.sharding, names[new], optimizer.state.pop(old), new)

    def for_training(self, options: DataParallelOptions, *, during_backward: bool = True) -> nn.Module:
        """The module to call in training, which averages gradients during backward where it can."""
        parts = self._parts
        group = parts.groups.data
        if group.size == 1 or self.sharding.averages_gradients:
            return self.model
        self.stop_training()  # Two wrappers must not listen to the same gradients.
        trains = any(weight.requires_grad for weight in self.model.parameters())
        if during_backward and parts.new_model_parallel is None and trains:
            _use_non_reentrant_checkpoints(self.model)
            self._data_parallel = group.data_parallel(self.model, options)
        if self._data_parallel:
            self._wrapped = {weight for weight in self.model.parameters() if weight.requires_grad}
            self._data_parallel.module.register_forward_pre_hook(partial(_note_pass, self._passes))
        when = "during backward" if self._data_parallel else "after backward"
        parts.plan.record("gradient averaging", when, f"once a step, over {group.size} processes")
        return self._data_parallel.module if self._data_parallel else self.model

    def stop_training(self) -> None:
        self._data_parallel = None

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        self._passes.accumulating = True
        try:
            with self._data_parallel.no_sync() if self._data_parallel else nullcontext():
                yield
        finally:
            self._passes.accumulating = False

    def take_averaged(self) -> set[torch.Tensor]:
        """The weights whose gradients backward has averaged in this step.

        The wrapper misses those that were unfrozen since it was made, and all if the loss called the bare model.
        """
        if self.sharding.averages_gradients:
            return set(self.model.parameters())
        averaged, self._passes.averaged = self._passes.averaged, False
        return self._wrapped if averaged else set()

    def whole_state_dict(self, keep: bool) -> dict[str, Any]:
        """The state of the unsharded model, on the host. All processes call this; those that `keep` get it."""
        self.sharding.release(self.model)
        return host_state_dict(self.model, self.sharding.gather, keep)

    @contextmanager
    def accepting_whole_weights(self) -> Iterator[None]:
        """Lets any loader that calls `load_state_dict`, such as PEFT's, load into a sharded model."""
        self.sharding.release(self.model)

        def scatter(model: nn.Module, state: dict[str, Any], *_: object) -> None:
            for name, parameter in model.named_parameters(remove_duplicate=False):
                if name in state:
                    state[name] = self.sharding.scatter(name, state[name], parameter)

        with self.model.register_load_state_dict_pre_hook(scatter):
            yield


def host_state_dict(
    model: nn.Module, gather: Callable[[str, torch.Tensor], torch.Tensor] = lambda _, whole: whole, keep: bool = True
) -> dict[str, Any]:
    wholes: dict[int, Any] = {}
    state = model.state_dict(keep_vars=True)
    for name, value in state.items():
        # Tied weights stay one tensor, which is how save_pretrained knows them.
        if id(value) not in wholes and isinstance(value, torch.Tensor):
            whole = gather(name, value)
            wholes[id(value)] = whole.detach().cpu() if keep else None
    return {name: wholes.get(id(value), value) for name, value in state.items()} if keep else {}


def _save_only_whole(save: Any, *args: Any, **keywords: Any) -> Any:
    if keywords.get("state_dict") is None:
        raise SettingError(
            "This model is sharded, so save_pretrained would write only one process's part. Call "
            "trainer.save_model(folder) or runtime.save(folder, model) in every process."
        )
    return save(*args, **keywords)


def is_sharded(model: nn.Module) -> bool:
    return hasattr(model, _SHARDING)


def _use_non_reentrant_checkpoints(model: nn.Module) -> None:
    """The reentrant kind gives the same gradients, but hides from data parallel which weights were used."""
    for module in model.modules():
        function = vars(module).get("_gradient_checkpointing_func")
        if isinstance(function, partial):
            vars(module)["_gradient_checkpointing_func"] = partial(function, use_reentrant=False)
