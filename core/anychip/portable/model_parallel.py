"""Tensor parallel and full sharding, alone or together, with every sharded weight a DTensor."""

import math
from functools import cache

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, distribute_tensor

from anychip.contracts import ModelParallel, ShardingContext
from anychip.errors import SettingError
from anychip.portable import full_shard, tensor_plans
from anychip.portable.buckets import in_buckets
from anychip.portable.tensor_parallel import Rearrangement, cut_layers


@cache
def _mesh(world: object, device_type: str, data_size: int, tensor_size: int) -> DeviceMesh:
    """Cached for each process group, since a mesh's own groups are never freed."""
    return init_device_mesh(device_type, (data_size, tensor_size), mesh_dim_names=("data", "tensor"))


class DTensorModelParallel(ModelParallel):
    def __init__(self, context: ShardingContext) -> None:
        self._context = context
        self._rearranged: dict[str, Rearrangement] = {}
        self._summed: tuple[str, ...] = ()
        self._gradients_compared = False
        self.averages_gradients = context.request.fully_shard and context.groups.data.size > 1

    def shard(self, model: nn.Module) -> None:
        context, groups = self._context, self._context.groups
        mesh = _mesh(dist.group.WORLD, context.backend.device.type, groups.data.size, groups.tensor.size)
        if groups.tensor.size > 1:
            self._cut(model, mesh["tensor"])
        if self.averages_gradients:
            blocks = full_shard.shard_blocks(model, mesh["data"])
            context.plan.record("sharded blocks", blocks, "each is gathered on its own; the rest as one")
        else:
            context.backend.place(model)

    def _cut(self, model: nn.Module, mesh: DeviceMesh) -> None:
        plan = tensor_plans.resolve(model, self._context.request.tensor_parallel_plan, mesh.size())
        self._rearranged = cut_layers(model, plan.styles, mesh)
        self._summed = tuple(f"{name}." for name, style in plan.styles.items() if style == tensor_plans.SUMMED)
        whole = f"; left whole (tied, or not supported): {', '.join(plan.left_whole)}" if plan.left_whole else ""
        self._context.plan.record("layers cut", len(plan.styles) - len(self._summed), f"by {plan.source}{whole}")

    def local(self, tensor: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():
            return tensor.to_local() if isinstance(tensor, DTensor) else tensor

    def shard_count(self, tensor: torch.Tensor) -> int:
        if not isinstance(tensor, DTensor):
            return 1
        sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
        return math.prod(size for size, placement in sizes if not placement.is_replicate())

    @torch.no_grad()
    def gather(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        return self._rearranged[name].undo(whole) if name in self._rearranged else whole

    def scatter(self, name: str, whole: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
        if not isinstance(parameter, DTensor):
            return whole
        if isinstance(whole, DTensor):  # PEFT cuts what it loads, without knowing of the rearrangement.
            whole = whole.full_tensor()
        whole = self._rearranged[name].apply(whole) if name in self._rearranged else whole
        return distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None)

    def finish_gradients(self, model: nn.Module) -> None:
        group = self._context.groups.tensor
        if group.size == 1:
            return
        gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
        partial = [self.local(gradient) for name, gradient in gradients.items() if name.startswith(self._summed)]
        in_buckets(partial, None, group.all_reduce)
        if not self._gradients_compared:
            self._gradients_compared = True
            self._compare_replicas(gradients)

    def _compare_replicas(self, gradients: dict[str, torch.Tensor]) -> None:
        """A plan that misses a weight inside a cut block would otherwise train on part of its gradient."""
        replicated = {name: gradient for name, gradient in gradients.items() if not _is_cut(gradient)}
        norms = torch.tensor([self.local(gradient).float().norm().item() for gradient in replicated.values()])
        everyone = torch.stack(self._context.groups.tensor.all_gather_object(norms))
        differs = everyone.amax(0) - everyone.amin(0) > 1e-2 * everyone.amax(0) + 1e-6 * norms.norm()
        found = [name for name, wrong in zip(replicated, differs, strict=True) if wrong]
        names = sorted(set().union(*self._context.groups.world.all_gather_object(found)))
        if names:
            raise SettingError(
                f"Under this tensor-parallel plan, the processes disagree on the gradient of {names[0]!r}, which "
                f"each holds whole. If it acts on cut activations, give its module the style "
                f"{tensor_plans.SUMMED!r} in tensor_parallel_plan."
            )

    def release(self, model: nn.Module) -> None:
        full_shard.reshard(model)


def _is_cut(tensor: torch.Tensor) -> bool:
    if not isinstance(tensor, DTensor):
        return False
    placements = dict(zip(tensor.device_mesh.mesh_dim_names or (), tensor.placements, strict=True))
    return "tensor" in placements and not placements["tensor"].is_replicate()
