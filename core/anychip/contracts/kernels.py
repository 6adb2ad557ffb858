"""The contracts for a vendor's kernels. They compute for the device's model alone, never for the CPU reference."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, kw_only=True)
class AttentionCall:
    """The arguments of one call of torch's `scaled_dot_product_attention`, already cast as autocast would."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    attn_mask: torch.Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False


@dataclass(frozen=True, kw_only=True)
class PackedAttentionCall:
    """Self-attention within each example of a packed sequence, without dropout, already cast as autocast would."""

    #: Each has the shape (tokens, heads, features). Keys and values may have fewer heads than queries.
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    #: Where each example starts, and then where the last one ends, in int32 on the device.
    boundaries: torch.Tensor
    #: The length of the longest example.
    longest: int
    is_causal: bool
    #: A query sees only the keys that are at most this many positions away.
    window: int | None = None
    scale: float | None = None


class AttentionKernel(ABC):
    """Computes attention. Under tensor parallel it gets this rank's heads.

    It must go by each call, since it also gets those of a model that runs beside its own, such as a teacher.
    """

    @abstractmethod
    def attend(self, call: AttentionCall) -> torch.Tensor | None:
        """Return what torch would, with gradients. `None` leaves the call to torch, as for a type that it lacks."""


@dataclass(frozen=True, kw_only=True)
class WeightUpdate:
    """This rank's part of one parameter group, as plain tensors: its shards, or their fp32 master weights."""

    weights: list[torch.Tensor]
    #: They are averaged, unscaled and clipped.
    gradients: list[torch.Tensor]
    #: Each weight's state under the optimizer's own keys, such as "exp_avg". The optimizer itself makes that state,
    #: by taking a weight's first step, so a checkpoint resumes with or without the kernel.
    states: list[Mapping[str, torch.Tensor]]
    #: The group's "lr" and other settings.
    settings: Mapping[str, Any]


class OptimizerKernel(ABC):
    """Takes the steps of one optimizer."""

    @abstractmethod
    def update(self, group: WeightUpdate) -> None:
        """Change the weights and their state in place, as the optimizer's own `step` would."""
