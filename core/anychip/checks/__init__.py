"""Computes one step in two ways and compares the results, so that nothing is inferred from a signature."""

from anychip.checks.detection import find_weighting
from anychip.checks.measuring import gradient_sketch, repeatable
from anychip.checks.padded_text import BatchKind
from anychip.checks.padding import harmless_padding
from anychip.checks.samples import LabelRules, pooled
from anychip.checks.weighting import Weighting, unlabelled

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
