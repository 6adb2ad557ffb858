"""Computes one step in two ways and compares the results, so that nothing is inferred from a signature."""

from anychip.parity.detection import find_weighting
from anychip.parity.measuring import gradient_sketch, repeatable
from anychip.parity.padded_text import BatchKind
from anychip.parity.padding import harmless_padding
from anychip.parity.samples import LabelRules, pooled
from anychip.parity.weighting import Weighting, unlabelled

__all__ = [
    "BatchKind",
    "LabelRules",
    "Weighting",
    "find_weighting",
    "gradient_sketch",
    "harmless_padding",
    "pooled",
    "repeatable",
    "unlabelled",
]
