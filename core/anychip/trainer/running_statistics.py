"""A forward pass may move a model's buffers, as BatchNorm's statistics. A step that does not count must not."""

import torch
from torch import nn


class RunningStatistics:
    def __init__(self, model: nn.Module) -> None:
        # What a model does not save is a cache, and its whole numbers are tables or packed weights, unless it counts.
        self._places = [
            (module, name)
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set and (buffer.is_floating_point() or buffer.ndim == 0)
        ]
        self._saved: list[tuple[nn.Module, str, torch.Tensor]] = []

    def remember(self) -> None:
        buffers = ((module, name, getattr(module, name, None)) for module, name in self._places)
        self._saved = [(module, name, each.detach().clone()) for module, name, each in buffers if each is not None]

    @torch.no_grad()
    def restore(self, unless: torch.Tensor | None = None) -> None:
        """`unless` lets a lazy device decide by itself."""
        for module, name, saved in self._saved:
            if (buffer := getattr(module, name)) is not None and buffer.shape == saved.shape:
                buffer.copy_(saved if unless is None else torch.where(unless, buffer, saved))
            elif unless is None:
                setattr(module, name, saved.clone())
