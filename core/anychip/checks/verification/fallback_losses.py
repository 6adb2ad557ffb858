"""Losses to verify with when the real one is not known, or cannot be computed on the host."""

from typing import NamedTuple

import torch
from torch import nn

from anychip.batching.tensors import Batch, Columns, tensors_in
from anychip.checks.objective import Loss, mean_loss


class ModelCall(NamedTuple):
    """A batch for a model that takes more than keywords."""

    args: tuple[Batch, ...]
    keywords: Columns


def _outputs(model: nn.Module, batch: Batch) -> Batch:
    return model(*batch.args, **batch.keywords) if isinstance(batch, ModelCall) else model(**batch)


def _own_loss(model: nn.Module, batch: Batch, device: torch.device) -> torch.Tensor:
    return mean_loss(_outputs(model, batch))


def _distance_from_a_target(model: nn.Module, batch: Batch, device: torch.device) -> torch.Tensor:
    found = [tensor for tensor in tensors_in(_outputs(model, batch)) if tensor.requires_grad]
    output = next((tensor for tensor in found if tensor.ndim), found[0]).float()
    target = torch.arange(output.shape[-1] if output.ndim else 1).cos().to(device)
    return (output - target).square().mean()


FALLBACK_LOSSES: dict[str, Loss] = {"the model's own loss": _own_loss, "a made-up loss": _distance_from_a_target}
