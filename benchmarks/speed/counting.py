"""Counts the work in a step. Unlike its time, the counts hardly depend on the chip."""

import gc
import weakref
from collections import Counter

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

aten = torch.ops.aten
#: Operators that torch's FLOP counter does not know, and one that does the same work on the same leading arguments.
_COUNTED_AS = {
    aten.addmm_: aten.addmm,
    aten.baddbmm_: aten.baddbmm,
    aten._scaled_dot_product_flash_attention_for_cpu: aten._scaled_dot_product_flash_attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: aten._scaled_dot_product_flash_attention_backward,
}
_NOT_COLLECTIVES = ("wait_tensor", "_wrap_tensor_autograd")


def matrix_flops(operator, args, kwargs, result):
    """Of a matrix product or an attention kernel. Masked scores count as if they were computed."""
    packet = operator.overloadpacket
    if operator.name().startswith("mkldnn::_linear_pointwise"):
        return 2 * result.numel() * args[0].shape[-1]
    formula = flop_registry.get(_COUNTED_AS.get(packet, packet))
    return formula(*args, **kwargs, out_val=result) if formula else 0


def _tensors(values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


class WorkCounter(TorchDispatchMode):
    """Counts what torch's dispatcher sees inside the block.

    Live bytes are those of all tensors on the device, also the weights and the optimizer's state. They miss a
    kernel's own scratch space, and the storages that full sharding resizes.
    """

    def __init__(self, device):
        super().__init__()
        self.counts, self._device, self._live, self._live_bytes = Counter(), device, set(), 0
        gc.collect()
        self._watch(each for each in gc.get_objects() if issubclass(type(each), torch.Tensor))

    def __torch_dispatch__(self, operator, kinds, args=(), kwargs=None):
        if DTensor in kinds:  # It comes back as operators on the local shards.
            return NotImplemented
        result = operator(*args, **(kwargs or {}))
        if operator.namespace in ("prim", "profiler"):
            return result
        self.counts.update(operators=1, flops=matrix_flops(operator, args, kwargs or {}, result))
        if "c10d" in operator.namespace and operator.overloadpacket.__name__ not in _NOT_COLLECTIVES:
            # The full tensor: an all-gather's output, or a reduce-scatter's input.
            sizes = (sum(tensor.nbytes for tensor in _tensors(each)) for each in (*args, result))
            self.counts.update(collectives=1, collective_bytes=max(sizes))
        self._watch(_tensors(result))
        return result

    def _watch(self, tensors):
        for tensor in tensors:
            if tensor.device.type != self._device.type or tensor.layout != torch.strided or isinstance(tensor, DTensor):
                continue
            storage = tensor.untyped_storage()
            if id(storage) not in self._live:
                self._live.add(id(storage))
                self._live_bytes += storage.nbytes()
                weakref.finalize(storage, self._forget, id(storage), storage.nbytes())
        self.counts["peak_bytes"] = max(self.counts["peak_bytes"], self._live_bytes)

    def _forget(self, key, size):
        self._live.remove(key)
        self._live_bytes -= size
