"""The model as it is on the host, whole and in fp32."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from anychip.contracts import ModelParallel

logger = logging.getLogger(__name__)

_STRUCTURE = "_anychip_structure"


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """A copy, which is in fp32 if the tensor was in half precision."""
    copied = tensor.detach().to("cpu", copy=True)
    return copied.float() if copied.dtype in (torch.float16, torch.bfloat16) else copied


def remember_structure(model: nn.Module) -> None:
    """Sharding rebuilds a model's layers, so a copy without weights is kept from before."""
    empty = {id(p): nn.Parameter(torch.empty_like(p, device="meta"), p.requires_grad) for p in model.parameters()}
    try:
        structure = copy.deepcopy(model, empty)
    except Exception:
        logger.debug("The model could not be copied", exc_info=True)
        structure = None
    vars(model)[_STRUCTURE] = structure


def whole_structure(model: nn.Module, sharding: ModelParallel) -> nn.Module | None:
    """The unsharded modules. `None` for a model that was sharded without being remembered."""
    return model if type(sharding) is ModelParallel else vars(model).get(_STRUCTURE)


class Twin:
    """Host weights that are lent to the model's own modules, since a loss may hold a reference to those."""

    def __init__(self, structure: nn.Module, model: nn.Module, sharding: ModelParallel) -> None:
        self.model = structure
        self.weights: dict[str, nn.Parameter] = {}
        self._by_original: dict[torch.Tensor, nn.Parameter] = {}
        sharding.release(model)
        for name, original in structure.named_parameters():
            weight = model.get_parameter(name)
            whole = nn.Parameter(on_host(sharding.gather(name, weight)), weight.requires_grad)
            self.weights[name] = self._by_original[original] = whole

    def _lend(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._by_original[tensor] if tensor in self._by_original else on_host(tensor)

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Afterwards every attribute is as it was, so no cache that was filled on the host stays."""
        tables: list[dict[str, Any]] = []
        for module in self.model.modules():
            tables += [vars(module), module._parameters, module._buffers]
        originals = [dict(table) for table in tables]
        try:
            for table in tables:
                table.update({name: self._lend(t) for name, t in table.items() if isinstance(t, torch.Tensor)})
            yield
        finally:
            for table, original in zip(tables, originals, strict=True):
                table.clear()
                table.update(original)

    def take_gradients(self) -> dict[str, torch.Tensor]:
        gradients = {name: weight.grad.to_dense() for name, weight in self.weights.items() if weight.grad is not None}
        for weight in self.weights.values():
            weight.grad = None
        return gradients
