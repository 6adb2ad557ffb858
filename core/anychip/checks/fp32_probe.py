"""Probes in fp32, whatever the weights are stored in, since rounding would hide a small change in a gradient."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import TypeVar

import torch
from torch import nn

from anychip.attributes import replaced
from anychip.batching.tensors import Batch, map_tensors
from anychip.checks.model_slice import ModelSlice
from anychip.checks.objective import Objective
from anychip.checks.probe import FP32_TOLERANCE, HOST, PassFailed, Probe
from anychip.checks.verification.dequantising import quantised_layers
from anychip.checks.verification.host_weights import HostWeights
from anychip.contracts import ModelParallel
from anychip.layout.forward_scope import ContextFactory
from anychip.layout.mixed_precision import widened
from anychip.layout.placed_model import PlacedModel
from anychip.layout.placing import reference_model
from anychip.portable import host_memory

T = TypeVar("T")

#: The copies may take this share of the free memory. The rest is for the activations of a few short examples.
_SHARE_OF_MEMORY = 0.75


def needs_fp32_copies(placed: PlacedModel) -> bool:
    return placed.has_coarse_weights or bool(quantised_layers(placed.model.modules()))


class Fp32Probe(Probe):
    """Runs on the placed model if that is in fp32. Otherwise it lends fp32 copies of a slice to the unsharded modules.

    All ranks create it together. That raises `PassFailed` if the copies cannot be made.
    """

    def __init__(self, objective: Objective, model_slice: ModelSlice) -> None:
        self._copies: HostWeights | None = None
        placed = objective.placed
        if not needs_fp32_copies(placed):
            super().__init__(objective, model_slice=model_slice)
            return
        if (unsharded := reference_model(placed.model)) is None:
            raise PassFailed("there is no copy of the model from before it was sharded or converted")
        if unsharded is not placed.model:
            objective = replace(objective, placed=replace(placed, model=unsharded, sharding=ModelParallel()))
        device = _device_with_room(placed, _bytes_needed(placed, model_slice), host_serves=objective.training)
        super().__init__(objective, None if device == placed.backend.device else unsharded, model_slice=model_slice)
        self.tolerance = FP32_TOLERANCE
        with self.failing_together():
            self._copies = HostWeights(unsharded, placed, model_slice, lambda each: widened(each.detach().to(device)))

    def run(self, compute: Callable[[Batch], T], batch: Batch, around: ContextFactory = nullcontext) -> T:
        self.objective.set_mode(self.model)  # Before the lending, whose end restores the modes of the slice alone.
        with self._copies.lent() if self._copies else nullcontext(), _without_flash_attention(self.model):
            return super().run(compute, map_tensors(widened, batch), around)


def _bytes_needed(placed: PlacedModel, model_slice: ModelSlice) -> int:
    """Count the copies, and the largest gradient twice. A probe drops each gradient as it arrives."""
    placed.sharding.release(placed.model)
    weights = model_slice.named_parameters(placed.model).values()
    copied = sum(each.numel() for each in weights if each.dtype is not torch.float32 or placed.mesh.shards_models)
    dequantised = sum(map(math.prod, quantised_layers(model_slice.modules(placed.model)).values()))
    return 4 * (copied + dequantised + 2 * max((each.numel() for each in weights if each.requires_grad), default=0))


def _device_with_room(placed: PlacedModel, needed: int, *, host_serves: bool) -> torch.device:
    """Prefer the device, whose own kernels the probe then covers. Every rank chooses the same."""
    backend, mesh = placed.backend, placed.mesh
    on_device = memory.free_bytes if (memory := backend.memory()) else math.inf
    on_host = host_memory(mesh.processes.local_size).free_bytes if host_serves else 0
    for device, free in ((backend.device, on_device), (HOST, on_host)):
        if needed <= _SHARE_OF_MEMORY * min(mesh.world.all_gather_object(free)):
            return device
    raise PassFailed(f"there is no room for {needed / 2**30:.1f} GiB of fp32 copies")


@contextmanager
def _without_flash_attention(model: nn.Module) -> Iterator[None]:
    """Use torch's attention in place of flash attention, which refuses fp32."""
    with ExitStack() as undo:
        for config in (vars(module).get("config") for module in model.modules()):
            if "flash" in str(getattr(config, "_attn_implementation", "")):
                undo.enter_context(replaced(config, _attn_implementation_internal="sdpa"))
        yield
