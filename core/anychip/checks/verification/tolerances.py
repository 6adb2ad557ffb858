"""How far a device may be from the CPU."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from anychip.contracts import Precision

FP32_BITS = 24
_KNOWN_BITS = {"fp32": FP32_BITS, "fp16": 11, "bf16": 8}
_FP8_BITS = 4


@dataclass(frozen=True)
class Tolerance:
    """Relative errors, above which a result is marginal and gross."""

    marginal: float
    gross: float

    def widened(self, rounding_error: float) -> "Tolerance":
        """For a result that rounding alone moves by this much."""
        if not math.isfinite(rounding_error):
            return self
        return Tolerance(max(self.marginal, 4 * rounding_error), max(self.gross, 8 * rounding_error))


#: Looser than fp32's, since some optimizers compute in half precision themselves.
UPDATE = Tolerance(0.03, 0.2)
_BY_BITS = {FP32_BITS: Tolerance(0.005, 0.05), 11: Tolerance(0.05, 0.25), 8: Tolerance(0.15, 0.5)}


def tolerance_for(bits: int) -> Tolerance:
    return next((tolerance for least, tolerance in _BY_BITS.items() if bits >= least), Tolerance(0.5, 0.9))


def significant_bits(name: str, precision: Precision) -> int:
    return precision.significant_bits or _KNOWN_BITS.get(name, _FP8_BITS)


def stored_bits(weights: Iterable[torch.Tensor]) -> int:
    """The significant bits of the coarsest weight, and no more than fp32's."""
    dtypes = {weight.dtype for weight in weights if weight.is_floating_point()}
    return min([FP32_BITS, *(1 - round(math.log2(torch.finfo(dtype).eps)) for dtype in dtypes)])


def relative(difference: float, size: float) -> float:
    """NaN counts as infinitely far."""
    if difference == 0:
        return 0.0
    return difference / size if size > 0 and not math.isnan(difference) else math.inf
