"""Recovers the matrices of quantised linear layers, whose own kernels may need the device."""

from collections.abc import Iterable

import torch
from torch import nn

from anychip.attributes import replaced

_ROWS_AT_ONCE = 2048


def quantised_layers(modules: Iterable[nn.Module]) -> dict[nn.Module, tuple[int, int]]:
    """Find the linear layers that store packed weights. Gives the numbers of their inputs and outputs."""
    layers = {}
    for module in modules:
        inputs, outputs = getattr(module, "in_features", None), getattr(module, "out_features", None)
        stored = (*module.parameters(recurse=False), *module.buffers(recurse=False))
        if isinstance(inputs, int) and isinstance(outputs, int) and any(map(_is_packed, stored)):
            layers[module] = (inputs, outputs)
    return layers


def _is_packed(tensor: torch.Tensor) -> bool:
    return tensor.ndim == 2 and (
        tensor.dtype in (torch.uint8, torch.int8, torch.int32) or hasattr(tensor, "quant_state")
    )


@torch.no_grad()
def dequantised(model: nn.Module, modules: Iterable[nn.Module]) -> dict[nn.Module, torch.Tensor]:
    """Read the matrix of each such layer among `modules`, on the host and in fp32, by giving it the identity."""
    dtype = next((each.dtype for each in model.parameters() if each.is_floating_point()), torch.float32)
    matrices = {}
    for layer, (inputs, _) in quantised_layers(modules).items():
        places = torch.arange(inputs, device=next(iter((*layer.parameters(), *layer.buffers()))).device)
        with replaced(layer, bias=None):
            parts = [layer((rows[:, None] == places).to(dtype)).cpu() for rows in places.split(_ROWS_AT_ONCE)]
        matrices[layer] = torch.cat(parts).t().float()
    return matrices
