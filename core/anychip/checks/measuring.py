"""Makes a model's passes repeatable and leaves no trace of them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from anychip.contracts import Backend
from anychip.randomness import restoring_rng

_SKETCH_SIZE = 2048


@contextmanager
def repeatable(model: nn.Module, backend: Backend) -> Iterator[None]:
    """Turns dropout off, and afterwards restores it with the modes, the buffers and the random generators."""
    modules: list[Any] = list(model.modules())
    rates = [
        (module, name, value)
        for module in modules
        for name, value in vars(module).items()
        if isinstance(value, float) and ("drop" in name or (name == "p" and "Dropout" in type(module).__name__))
    ]
    modes = [(module, module.training) for module in modules]
    # BigBird gives up its sparse attention for good when it meets a short row.
    attentions = [(m.set_attention_type, m.attention_type) for m in modules if hasattr(m, "set_attention_type")]
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in modules
        for name, buffer in module.named_buffers(recurse=False)
    ]
    try:
        for module, name, _ in rates:
            setattr(module, name, 0.0)
        with restoring_rng(backend):
            yield
    finally:
        for module, name, value in rates:
            setattr(module, name, value)
        for module, training in modes:
            module.training = training
        for set_kind, kind in attentions:
            set_kind(kind)
        for module, name, buffer, saved in buffers:
            # A buffer that was replaced is a cache, whose module knows best.
            if getattr(module, name) is buffer:
                buffer.detach().copy_(saved)


def gradient_sketch(model: nn.Module, local: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """Evenly spaced elements of every gradient, which are then cleared. A large model's take little room."""
    sketches = []
    for parameter in model.parameters():
        if parameter.requires_grad:
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            flat = local(gradient).to_dense().reshape(-1)
            sketches.append(flat[:: len(flat) // _SKETCH_SIZE | 1].to("cpu", torch.float32, copy=True))
            parameter.grad = None
    return torch.cat(sketches)
