"""Recovers the matrices of quantised linear layers, whose own kernels may need the device."""

from collections.abc import Iterable

import torch
from torch import nn

from anychip.attributes import replaced
from anychip.layout.placed_model import PlacedModel

_ROWS_AT_ONCE = 2048


def quantised_layers(modules: Iterable[nn.Module]) -> dict[nn.Module, tuple[int, int]]:
    """Find the linear layers that store packed weights. Gives the numbers of their inputs and outputs."""
    layers = {}
    for module in modules:
        inputs, outputs = getattr(module, "in_features", None), getattr(module, "out_features", None)
        stored = (*module.parameters(recurse=False), *module.buffers(recurse=False))
        # bitsandbytes may store packed weights in a floating-point type.
        is_packed = hasattr(module, "quant_state") or any(map(_is_packed, stored))
        if isinstance(inputs, int) and isinstance(outputs, int) and is_packed:
            layers[module] = (inputs, outputs)
    return layers


def _is_packed(tensor: torch.Tensor) -> bool:
    # torchao's weights have the type that they stand for, and hold the packed tensor inside.
    inner = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    parts = [part for name in inner if isinstance(part := getattr(tensor, name), torch.Tensor)]
    is_narrow = any(each.element_size() == 1 or each.dtype is torch.int32 for each in (tensor, *parts))
    return tensor.ndim == 2 and tensor.dtype is not torch.bool and (is_narrow or hasattr(tensor, "quant_state"))


def dequantised(placed: PlacedModel, path: str, inputs: int) -> torch.Tensor:
    """Read such a layer's matrix, on the host and in fp32, by giving it the identity. All ranks call this."""
    return torch.as_tensor(placed.full.from_its_stage(f"{path}.weight", lambda: _matrix(placed, path, inputs))).cpu()


@torch.no_grad()
def _matrix(placed: PlacedModel, path: str, inputs: int) -> torch.Tensor:
    layer, floats = placed.model.get_submodule(path), (w for w in placed.model.parameters() if w.is_floating_point())
    dtype = next((weight.dtype for weight in floats), torch.float32)
    full = {name: placed.sharding.gather(f"{path}.{name}", w) for name, w in layer.named_parameters(recurse=False)}
    places = torch.arange(inputs, device=next(iter((*full.values(), *layer.buffers()))).device)
    # In evaluation mode, bitsandbytes may repack the weight on a CPU in a way that has no backward pass.
    with replaced(layer, _parameters={**layer._parameters, **full}, bias=None, training=True):
        parts = [layer.forward((rows[:, None] == places).to(dtype)).cpu() for rows in places.split(_ROWS_AT_ONCE)]
    return torch.cat(parts).t().float()
