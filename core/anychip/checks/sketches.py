"""Samples of tensors, which stand in for them so that a large model's results take little room."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch

_GRADIENT_SKETCH_SIZE = 2048


def sketch(tensor: torch.Tensor, size: int) -> torch.Tensor:
    """About `size` evenly spaced elements, in fp32."""
    flat = tensor.detach().reshape(-1)
    return flat[:: len(flat) // size | 1].to(torch.float32, copy=True)


@contextmanager
def sketching_gradients(
    weights: Iterable[torch.Tensor], local: Callable[[torch.Tensor], torch.Tensor]
) -> Iterator[list[torch.Tensor]]:
    """Add each gradient to its weight's sketch as it arrives, and drop it. The sketches stay on the device.

    `local` gives this rank's shard of a tensor.
    """
    sums = {weight: sketch(local(weight), _GRADIENT_SKETCH_SIZE).zero_() for weight in weights if weight.requires_grad}

    def take(weight: torch.Tensor) -> None:
        if weight.grad is not None:
            sums[weight] += sketch(local(weight.grad).to_dense(), _GRADIENT_SKETCH_SIZE)
            weight.grad = None

    with ExitStack() as hooks:
        for weight in sums:
            hooks.enter_context(weight.register_post_accumulate_grad_hook(take))
        yield list(sums.values())
    for weight in sums:  # A plugin's sharding may set gradients without calling hooks.
        take(weight)
