"""Finds plugins, and chooses among what they offer. Nothing here imports torch."""

from anychip.discovery.choosing import (
    choose_collectives,
    choose_model_parallel,
    choose_precision,
    choose_speedups,
    choose_zero_1,
)
from anychip.discovery.probing import backends, open_backend, prepare_environment, require_available
from anychip.discovery.registry import collect, register

__all__ = [
    "backends",
    "choose_collectives",
    "choose_model_parallel",
    "choose_precision",
    "choose_speedups",
    "choose_zero_1",
    "collect",
    "open_backend",
    "prepare_environment",
    "register",
    "require_available",
]
