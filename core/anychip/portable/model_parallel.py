"""Tensor parallel and full sharding, alone or together, with every sharded weight a DTensor."""

import math
import os
import tempfile
from functools import cache
from typing import cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from anychip.contracts import ShardingContext
from anychip.portable.full_shard import FullShard, reshard
from anychip.portable.interrupted_pass import abandon_interrupted_pass
from anychip.portable.tensor.exchange import own_chunk
from anychip.portable.tensor.key_value_heads import SummedCopies
from anychip.portable.tensor_parallel import TensorParallel


@cache
def _mesh(world: object, device_type: str, **sizes: int) -> DeviceMesh:
    """Build the device mesh, once for each `world` and shape, since a mesh's process groups are never freed."""
    return init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def _world() -> object:
    """The default process group. A process that offloads alone gets one of its own, since FSDP2 needs a mesh."""
    if not dist.is_initialized():
        descriptor, path = tempfile.mkstemp()  # The store removes it.
        os.close(descriptor)
        store = dist.FileStore(path, 1)  # type: ignore[attr-defined]
        dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    return dist.group.WORLD


def _torch_style(style: str) -> ColwiseParallel | RowwiseParallel:
    if style.startswith("colwise"):
        return ColwiseParallel(output_layouts=Replicate() if style == "colwise_gather_output" else None)
    return RowwiseParallel(input_layouts=Replicate() if style == "rowwise_split_input" else None)


def _wait_for_output(layer: nn.Module, inputs: object, output: object) -> None:
    """torch keeps a collective's result until it is waited for, and recomputation may stop before anything reads it."""
    if isinstance(output, AsyncCollectiveTensor):
        output.trigger_wait()


class DTensorModelParallel(TensorParallel):
    def __init__(self, context: ShardingContext) -> None:
        super().__init__(context)
        self._offloads = context.request.offload == "parameters"
        groups, shards = context.groups, context.request.shard_group_size
        self.averages_gradients = context.request.fully_shard and (groups.replicas.size > 1 or self._offloads)
        self._context, ranks = context, groups.replicas.size
        self._data_sizes = {"replica": ranks // shards, "data": shards} if shards else {"data": ranks}

    @property
    def _device_mesh(self) -> DeviceMesh:
        groups = self._groups
        stages = {"pipeline": groups.pipeline.size} if groups.pipeline.size > 1 else {}
        return _mesh(_world(), self._backend.device.type, **stages, **self._data_sizes, tensor=groups.tensor.size)

    def _shard_modules(self, model: nn.Module) -> None:
        super()._shard_modules(model)
        self._shard_fully(model)

    def _shard_weight(self, name: str, full: torch.Tensor, dim: int) -> torch.Tensor:
        own = own_chunk(full, dim, self._group.size, self._group.rank).clone(memory_format=torch.contiguous_format)
        stride = torch.empty(full.shape, device="meta").stride()
        return DTensor.from_local(own, self._device_mesh["tensor"], [Shard(dim)], shape=full.shape, stride=stride)

    def _shard_linear(self, model: nn.Module, path: str, style: str, copies: SummedCopies | None) -> None:
        """torch's own styles serve wherever they can, since a compiler traces through them."""
        if copies or self.sequence_shards > 1:
            super()._shard_linear(model, path, style, copies)
        else:
            layer = model.get_submodule(path)
            parallelize_module(layer, self._device_mesh["tensor"], _torch_style(style), src_data_rank=None)
            layer.register_forward_hook(_wait_for_output)

    def _shard_fully(self, model: nn.Module) -> None:
        if self.averages_gradients:
            self._full_shard = FullShard(model, self._device_mesh[tuple(self._data_sizes)], self._context)
            blocks = self._full_shard.blocks
            self._plan.record("sharded blocks", len(blocks), "each is gathered on its own; the rest as one")

    def _place(self, model: nn.Module) -> None:
        if not self.averages_gradients:  # FSDP2 has placed it.
            super()._place(model)

    def local(self, tensor: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():
            return tensor.to_local() if isinstance(tensor, DTensor) else tensor

    def shard_count(self, tensor: torch.Tensor) -> int:
        if not isinstance(tensor, DTensor):
            return 1
        sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
        return math.prod(size for size, each in sizes if not each.is_replicate()) // self._copies.get(tensor, 1)

    @torch.no_grad()
    def gather(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, DTensor):  # Offloaded shards meet over the device's links too.
            tensor = cast(DTensor, tensor.to(self._backend.device)).full_tensor()
        return self._as_saved(name, tensor)

    def scatter(self, name: str, whole: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
        if not isinstance(parameter, DTensor):
            return whole
        if isinstance(whole, DTensor):
            # PEFT shards what it loads, without knowing of the rearrangement. It takes a head without its copies for
            # a shard, if the shapes happen to agree.
            has_copies = name in self._rearranged and self._rearranged[name].copies > 1
            whole = whole.to_local() if has_copies else whole.full_tensor()
        own = self._arranged(name, whole)
        mesh, placements = parameter.device_mesh, parameter.placements
        # Not `distribute_tensor`, which copies the full tensor to the device. Tensor parallel has sharded first.
        for axis, placement in reversed(list(enumerate(placements))):
            if (dim := getattr(placement, "dim", None)) is not None:
                own = own_chunk(own, dim, mesh.size(axis), mesh.get_local_rank(axis))
        own = own.detach().to(self._backend.device, copy=True, memory_format=torch.contiguous_format)
        shard = DTensor.from_local(own, mesh, placements, shape=parameter.shape, stride=parameter.stride())
        return shard.cpu() if self._offloads else shard  # `from_local` would move a host tensor to the device.

    def finish_gradients(self, model: nn.Module) -> None:
        if self.averages_gradients:
            self._full_shard.finish_gradients(model)
        super().finish_gradients(model)

    def release(self, model: nn.Module) -> None:
        abandon_interrupted_pass(model)
        reshard(model)
