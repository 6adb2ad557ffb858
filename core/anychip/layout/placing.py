"""Puts a model on the device and the mesh, in one fixed order."""

import copy
import logging
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from anychip.batching.tensors import warn_of_float64
from anychip.contracts import Backend, Collectives, ModelParallel
from anychip.errors import SettingError
from anychip.layout.deferred import materialise, on_meta
from anychip.layout.equal_weights import start_from_equal_weights
from anychip.layout.host_twin import is_probed_on_the_host, keep_host_weights
from anychip.layout.initialising import defer_initialisation
from anychip.layout.mesh import Mesh
from anychip.layout.mixed_precision import MixedPrecision
from anychip.layout.model_flops import remember_flops
from anychip.layout.own_noise import draw_own_noise
from anychip.layout.reading_shards import reads_shards, shard_and_read
from anychip.layout.together import failing_together
from anychip.portable.quantised import keep_packing_of_weights

logger = logging.getLogger(__name__)

_SHARDING, _CONVERTED_FOR, _REFERENCE = "_anychip_sharding", "_anychip_converted_for", "_anychip_reference"
#: Placing may replace a parameter that an optimizer holds, so this attribute of the old one points to the new.
SUCCESSOR = "_anychip_successor"


@dataclass(frozen=True)
class ShardingRecord:
    """Kept on a sharded model, since its sharding outlives the runtime."""

    layout: Hashable
    sharding: ModelParallel


def sharding_record(model: nn.Module) -> ShardingRecord | None:
    return getattr(model, _SHARDING, None)


def reference_model(model: nn.Module) -> nn.Module | None:
    """The model's modules from before it was converted or sharded, or `None` if they were changed and not kept."""
    reference: nn.Module | None = vars(model).get(_REFERENCE, model)
    return reference


def place(model: nn.Module, backend: Backend, mesh: Mesh, precision: MixedPrecision, *, keep_reference: bool) -> None:
    """Give all ranks the same weights, convert the model for the precision, then move or shard it."""
    layout, record = mesh.model_layout, sharding_record(model)
    converted_for, needed = vars(model).get(_CONVERTED_FOR), precision.name if precision.converts_modules else None
    if converted_for != needed and (converted_for or record):
        raise SettingError(
            f"This model is prepared for another precision than {precision.name}. Save it, and load it again."
        )
    if record:
        if record.layout != layout or not mesh.shards_models:
            raise SettingError("This model is already sharded in another layout. Save it, and load it again.")
        _convert(model, precision)
        return
    sharding, unsent = mesh.new_model_parallel and mesh.new_model_parallel(), set[str]()
    _initialise_if_empty(model, mesh.world)
    keep_packing_of_weights(model)
    before = dict(model.named_parameters())
    if mesh.world.size > 1:
        unsent = start_from_equal_weights(model, mesh.world, reads_shards=reads_shards(sharding) and not needed)
        backend.end_step()
    if mesh.shards_models:
        _refuse_prompt_learning(model)
        remember_flops(model)
        _cast_float64(model, backend)
    if (needed or mesh.shards_models) and _REFERENCE not in vars(model):
        vars(model)[_REFERENCE] = _copy_without_weights(model) if keep_reference else None
    _convert(model, precision)
    if sharding is None:
        move_to_device(model, backend)
    else:
        shard_and_read(model, sharding, unsent, mesh.world, backend)
        draw_own_noise(model, backend, mesh)
        _mark_as_sharded(model, ShardingRecord(layout, sharding))
    for name, weight in model.named_parameters():
        if before.get(name, weight) is not weight:
            setattr(before[name], SUCCESSOR, weight)


def _initialise_if_empty(model: nn.Module, world: Collectives) -> None:
    """Rank 0 decides. Under `cpu_ram_efficient_loading` the others' weights are empty because it has loaded them."""
    if world.broadcast_object(any(weight.is_meta for weight in model.parameters())):
        with failing_together(world):
            defer_initialisation(model)


def _convert(model: nn.Module, precision: MixedPrecision) -> None:
    if precision.converts_modules and model not in precision.converted:
        precision.implementation.convert(model)
        precision.converted.add(model)
        vars(model)[_CONVERTED_FOR] = precision.name


def _mark_as_sharded(model: nn.Module, record: ShardingRecord) -> None:
    vars(model)[_SHARDING] = record
    for module in model.modules():
        if hasattr(type(module), "save_pretrained") and callable(save := module.save_pretrained):
            vars(module)["save_pretrained"] = partial(_save_only_full_weights, save)


def move_to_device(model: nn.Module, backend: Backend) -> None:
    if not hasattr(model, "hf_device_map"):  # Such a model has placed itself.
        _cast_float64(model, backend)
        if is_probed_on_the_host(backend.capabilities):
            keep_host_weights(model)
        backend.place(model)
        for weight in model.parameters():  # A backend need not touch those that are on its device already.
            materialise(weight)


def _cast_float64(model: nn.Module, backend: Backend) -> None:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.dtype is torch.float64 and not backend.capabilities.float64:
            warn_of_float64(name, backend)
            tensor.data = tensor.data.float()


def _refuse_prompt_learning(model: nn.Module) -> None:
    if any(config.is_prompt_learning for config in getattr(model, "peft_config", {}).values()):
        raise SettingError(
            "PEFT cannot save a learnt prompt or prefix from a sharded model. Use LoRA, or drop fully_shard and "
            "the sizes of model parallel."
        )


def _copy_without_weights(model: nn.Module) -> nn.Module | None:
    empty = {id(p): nn.Parameter(on_meta(p), p.requires_grad) for p in model.parameters()}
    try:
        return copy.deepcopy(model, empty)
    except Exception:
        logger.debug("The model could not be copied", exc_info=True)
        return None


def _save_only_full_weights(save: Callable[..., object], *args: object, **keywords: object) -> object:
    if keywords.get("state_dict") is None:
        raise SettingError(
            "This model is sharded, so save_pretrained would write only one rank's shard. Call "
            "trainer.save_model(folder) or runtime.save(folder, model) on every rank."
        )
    return save(*args, **keywords)
