"""Checks a Trainer's model, loss and optimizer against the CPU, on its first batch."""

from functools import partial
from typing import Any

import torch
from torch import nn

from anychip.attributes import replaced
from anychip.checks.verification import MODEL_LOSSES
from anychip.runtime.verifying import subject_for, verify, wants_verification
from anychip.trainer.mixed_precision import autocast_forward
from anychip.trainer.session import Session


def verify_first_batch(session: Session, batch: Any, optimizer: torch.optim.Optimizer) -> None:
    """Every process calls this, before the model is wrapped."""
    parts, trainer, placed = session.parts, session.trainer, session.placed()
    if not wants_verification(parts):
        return

    def loss(model: nn.Module, inputs: Any, device: torch.device) -> torch.Tensor:
        with replaced(trainer, model=model), trainer.compute_loss_context_manager():
            items = session.private.items_in(inputs, device)
            return torch.mean(trainer.compute_loss(model, inputs, num_items_in_batch=items))

    losses, autocast = {"the loss": loss, **MODEL_LOSSES}, partial(autocast_forward, placed.model, parts)
    subject = subject_for(parts, placed.model, placed.sharding, batch, optimizer, losses, autocast)
    with session.on_trial():
        verify(parts, subject, session.plan)
