"""Checks a device against the CPU in fp32, on one batch: the loss, the gradients and one optimizer update."""

from anychip.checks.verification.comparison import Finding, compare
from anychip.checks.verification.passes import MODEL_LOSSES, Call, Subject
from anychip.checks.verification.tolerances import significant_bits
from anychip.checks.verification.twin import remember_structure

__all__ = ["MODEL_LOSSES", "Call", "Finding", "Subject", "compare", "remember_structure", "significant_bits"]
