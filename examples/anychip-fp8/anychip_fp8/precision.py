"""Emulates fp8's rounding, without its speed, to show whether a model would tolerate it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from anychip.contracts import Precision

FORMAT = torch.float8_e4m3fn


def rounded(tensor: torch.Tensor) -> torch.Tensor:
    """Round to fp8, scaled to fill the format's range. The gradient passes through unrounded."""
    values = tensor.detach()
    scale = values.abs().max().clamp_min(1e-12) / torch.finfo(FORMAT).max
    return tensor + ((values / scale).to(FORMAT).to(values.dtype) * scale - values)


class RoundingLinearLayers(TorchFunctionMode):
    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if function is torch.nn.functional.linear:
            args = (*map(rounded, args[:2]), *args[2:])
        elif function is torch.addmm:  # GPT-2's layers, whose bias comes first.
            args = (args[0], *map(rounded, args[1:]))
        return function(*args, **(kwargs or {}))


class Fp8(Precision):
    significant_bits = 4

    def autocast(self) -> RoundingLinearLayers:
        return RoundingLinearLayers()
