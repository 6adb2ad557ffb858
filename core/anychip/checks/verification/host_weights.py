"""The weights of a model, or of a slice of it, as the CPU reference needs them: on the host, unsharded, and in fp32."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import nn
from torch.nn import functional

from anychip.checks.model_slice import ModelSlice
from anychip.checks.verification.dequantising import dequantised, quantised_layers
from anychip.layout.mixed_precision import widened
from anychip.layout.placed_model import PlacedModel, StateDict


def host_copy(tensor: torch.Tensor) -> torch.Tensor:
    return widened(tensor.detach().to("cpu", copy=True))


class HostWeights:
    """Lent to the unsharded model's own modules for a pass, since a loss may hold a reference to those."""

    def __init__(
        self,
        unsharded: nn.Module,
        placed: PlacedModel,
        model_slice: ModelSlice,
        copy: Callable[[torch.Tensor], torch.Tensor] = host_copy,
    ) -> None:
        """`copy` gives a full tensor in fp32. Another than the default may keep it on the device."""
        self._copy = copy
        self.model, self.model_slice, self._modules = unsharded, model_slice, model_slice.modules(unsharded)
        self.by_name: dict[str, nn.Parameter] = {}
        self._by_original: dict[torch.Tensor, nn.Parameter] = {}
        placed.sharding.release(placed.model)
        paths = {module: path for path, module in unsharded.named_modules()}
        packed = quantised_layers(self._modules)
        self.dequantised = {
            each: copy(dequantised(placed, paths[each], inputs)) for each, (inputs, _) in packed.items()
        }
        for name, original in model_slice.named_parameters(unsharded).items():
            weight = placed.model.get_parameter(name)
            full = nn.Parameter(copy(torch.as_tensor(placed.full.gather(name, weight))), weight.requires_grad)
            self.by_name[name] = self._by_original[original] = full

    def _lend(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._by_original[tensor] if tensor in self._by_original else self._copy(tensor)

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Afterwards every attribute is as it was, so no cache that was filled on the host stays."""
        attributes = [vars(module) for module in self._modules]
        tables = [table for each in attributes for table in (each, each["_parameters"], each["_buffers"])]
        originals = [dict(table) for table in tables]
        try:
            for table in tables:
                table.update({name: self._lend(t) for name, t in table.items() if isinstance(t, torch.Tensor)})
            for layer, matrix in self.dequantised.items():
                vars(layer)["forward"] = partial(functional.linear, weight=matrix, bias=getattr(layer, "bias", None))
            yield
        finally:
            for table, original in zip(tables, originals, strict=True):
                table.clear()
                table.update(original)

    def take_gradients(self) -> StateDict:
        gradients = {name: weight.grad.to_dense() for name, weight in self.by_name.items() if weight.grad is not None}
        for weight in self.by_name.values():
            weight.grad = None
        return gradients
