"""Runs a user's optimizer hooks around a step that is taken in parts, or on other tensors than the weights."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.optim import Optimizer

from anychip.attributes import replaced

_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")


def has_step_hooks(optimizer: Optimizer) -> bool:
    return any(getattr(optimizer, name, None) for name in _HOOKS)


@contextmanager
def hooks_outside(optimizer: Optimizer) -> Iterator[None]:
    """The hooks run once, before and after the block, so that they see all gradients and all new weights."""
    before, after = (list(getattr(optimizer, name, {}).values()) for name in _HOOKS)
    for hook in before:
        hook(optimizer, (optimizer,), {})
    with replaced(optimizer, **{name: {} for name in _HOOKS}):
        yield
    for hook in after:
        hook(optimizer, (optimizer,), {})
