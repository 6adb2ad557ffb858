"""Undoes what the forward passes of a skipped step did to a model's buffers, such as BatchNorm's statistics."""

import torch
from torch import nn


def running_buffers(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """The module and attribute of each buffer that may follow the data, by its full name."""
    # A buffer that is not saved is a cache. One of integers is a table or packed weights, unless it is a counter.
    return {
        f"{prefix}.{name}".lstrip("."): (module, name)
        for prefix, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set and (buffer.is_floating_point() or buffer.ndim == 0)
    }


class RunningStatistics:
    def __init__(self, model: nn.Module) -> None:
        self._places = list(running_buffers(model).values())
        self._saved: list[tuple[nn.Module, str, torch.Tensor]] = []

    def remember(self) -> None:
        buffers = ((module, name, getattr(module, name, None)) for module, name in self._places)
        self._saved = [(module, name, each.detach().clone()) for module, name, each in buffers if each is not None]

    @torch.no_grad()
    def restore(self, unless: torch.Tensor | None = None) -> None:
        """Put back what was remembered. `unless` is a flag on a lazy device, which then decides by itself."""
        for module, name, saved in self._saved:
            if (buffer := getattr(module, name)) is not None and buffer.shape == saved.shape:
                buffer.copy_(saved if unless is None else torch.where(unless, buffer, saved))
            elif unless is None:
                setattr(module, name, saved.clone())
