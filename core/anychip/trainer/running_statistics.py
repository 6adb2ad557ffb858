"""A forward pass moves the running statistics of BatchNorm and its kin. A step that does not count must not."""

import torch
from torch import nn


class RunningStatistics:
    def __init__(self, model: nn.Module) -> None:
        self._modules = [module for module in model.modules() if getattr(module, "track_running_stats", False)]
        self._saved: list[tuple[torch.Tensor, torch.Tensor]] = []

    def remember(self) -> None:
        self._saved = [(buffer, buffer.clone()) for module in self._modules for buffer in module.buffers()]

    def restore(self, unless: torch.Tensor | None = None) -> None:
        """`unless` lets a lazy device decide by itself."""
        for buffer, saved in self._saved:
            buffer.copy_(saved if unless is None else torch.where(unless, buffer, saved))
