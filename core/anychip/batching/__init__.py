"""Turns a data loader into optimizer steps, each a set of rows that no layout changes."""

from anychip.batching.layout import StepLayout, chunks
from anychip.batching.loader import Share, SharedLoader, any_batch, own_or_spare
from anychip.batching.steps import Step, Steps, is_stored, length
from anychip.batching.tensors import leaves, map_tensors, row_count, same_values, take_rows, to_device

__all__ = [
    "Share",
    "SharedLoader",
    "Step",
    "StepLayout",
    "Steps",
    "any_batch",
    "chunks",
    "is_stored",
    "leaves",
    "length",
    "map_tensors",
    "own_or_spare",
    "row_count",
    "same_values",
    "take_rows",
    "to_device",
]
