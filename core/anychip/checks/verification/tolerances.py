"""How far a device may be from the CPU."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import nn

from anychip.batching.tensors import map_tensors
from anychip.checks.verification.dequantising import quantised_layers
from anychip.layout.mixed_precision import MixedPrecision

FP32_BITS = 24
_KNOWN_BITS = {"fp32": FP32_BITS, "fp16": 11, "bf16": 8}
_FP8_BITS = 4


@dataclass(frozen=True)
class Tolerance:
    """Relative errors, above which a result is marginal and gross."""

    marginal: float
    gross: float

    def widened(self, rounding_error: float) -> "Tolerance":
        """The tolerance for a result that rounding alone moves by this much."""
        if not math.isfinite(rounding_error):
            return self
        return Tolerance(max(self.marginal, 4 * rounding_error), max(self.gross, 8 * rounding_error))


#: Looser than fp32's, since some optimizers compute in half precision themselves.
UPDATE = Tolerance(0.03, 0.2)
_BY_BITS = {FP32_BITS: Tolerance(0.005, 0.05), 11: Tolerance(0.05, 0.25), 8: Tolerance(0.15, 0.5)}


def tolerance_for(bits: int) -> Tolerance:
    return next((tolerance for least, tolerance in _BY_BITS.items() if bits >= least), Tolerance(0.5, 0.9))


def significant_bits(precision: MixedPrecision) -> int:
    return precision.implementation.significant_bits or _KNOWN_BITS.get(precision.name, _FP8_BITS)


def stored_bits(model: nn.Module) -> int:
    """The significant bits of the coarsest weight, and no more than fp32's. Quantised layers compute as bf16 does."""
    dtypes = {weight.dtype for weight in model.parameters() if weight.is_floating_point()}
    dtypes |= {torch.bfloat16} if quantised_layers(model.modules()) else set()
    return min([FP32_BITS, *(1 - round(math.log2(torch.finfo(dtype).eps)) for dtype in dtypes)])


@contextmanager
def rounding_noise(model: nn.Module, bits: int, seed: int) -> Iterator[None]:
    """Disturb each layer's output as rounding to `bits` would, to show how much the model makes of that."""
    generator = torch.Generator().manual_seed(seed)
    size = 2.0 ** -min(bits - 1, 20)  # In fp32, the order of long sums matters more than the last bit.

    def disturb(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor
        return tensor * torch.empty(tensor.shape).uniform_(1 - size, 1 + size, generator=generator)

    with ExitStack() as hooks:
        for layer in (module for module in model.modules() if next(module.children(), None) is None):
            hooks.enter_context(layer.register_forward_hook(lambda _, __, output: map_tensors(disturb, output)))
        yield
