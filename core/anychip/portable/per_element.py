"""Tells apart the two kinds of an optimizer's state."""

from typing import TypeGuard

import torch


def is_per_element(value: object) -> TypeGuard[torch.Tensor]:
    """Whether a part of an optimizer's state is sized like its weight, as a count of steps is not."""
    return isinstance(value, torch.Tensor) and value.ndim > 0
