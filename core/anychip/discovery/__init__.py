"""Finds plugins, and chooses among what they offer. Nothing here imports torch."""

from anychip.discovery.choosing import (
    choose_collectives,
    choose_model_parallel,
    choose_precision,
    choose_speedups,
    choose_zero_1,
    rank_attention_kernels,
    rank_optimizer_kernels,
)
from anychip.discovery.options import build_plugin_options
from anychip.discovery.probing import backends, open_backend, prepare_environment, require_available
from anychip.discovery.registry import collect, register

__all__ = [
    "backends",
    "build_plugin_options",
    "choose_collectives",
    "choose_model_parallel",
    "choose_precision",
    "choose_speedups",
    "choose_zero_1",
    "collect",
    "open_backend",
    "prepare_environment",
    "rank_attention_kernels",
    "rank_optimizer_kernels",
    "register",
    "require_available",
]
