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


def holds_plain_numbers(buffer: torch.Tensor | None) -> bool:
    """False for a buffer that is sparse, in fp8, or not yet made."""
    if buffer is None or nn.parameter.is_lazy(buffer) or buffer.is_meta or buffer.layout is not torch.strided:
        return False
    return buffer.element_size() > 1 or not buffer.is_floating_point()


class RunningStatistics:
    def __init__(self, *models: nn.Module) -> None:
        self._places = [place for model in models for place in running_buffers(model).values()]
        self._saved: list[tuple[nn.Module, str, torch.Tensor]] = []
        self._is_current = True

    def remember(self, *, is_current: bool = True) -> None:
        """Unless the step begins now, the buffers may yet be changed on purpose, and only NaN will be undone."""
        places = [(module, name) for module, name in self._places if holds_plain_numbers(getattr(module, name, None))]
        self._saved = [(module, name, module.get_buffer(name).detach().clone()) for module, name in places]
        self._is_current = is_current

    @torch.no_grad()
    def restore(self, unless: torch.Tensor | None = None) -> None:
        """Put back what was remembered. `unless` is a flag on a lazy device, which then decides by itself."""
        for module, name, saved in self._saved:
            buffer = getattr(module, name, None)
            if buffer is None or buffer.shape != saved.shape:
                if unless is None and name in module._buffers:
                    setattr(module, name, saved.clone())
                continue
            restored = saved if self._is_current else torch.where(buffer.isfinite(), buffer, saved)
            # Autograd must not see the change, since another model's backward pass may still need the buffer.
            if unless is None:
                buffer.data.copy_(restored)
            else:
                setattr(module, name, torch.where(unless, buffer, restored))
