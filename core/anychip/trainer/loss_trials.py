"""Tries a Trainer's loss on a few rows, to learn how its pieces add up. All processes try the same rows."""

from collections.abc import Callable
from typing import Any

import torch

from anychip.batching import same_values
from anychip.parity import Weighting, find_weighting, gradient_sketch, repeatable
from anychip.randomness import rng_state
from anychip.trainer.session import Session


def weighting_by_gradients(session: Session, batch: Any) -> Weighting:
    model, parts = session.trainer.model, session.parts

    def gradients(sample: Any) -> torch.Tensor:
        model.zero_grad()
        _loss(session, sample).backward()
        return gradient_sketch(model, session.placed().sharding.local)

    with repeatable(model, parts.backend):
        model.train()
        before = rng_state(parts.backend)
        weighting = _find(session, gradients, batch)
        drew_noise = not same_values(before, rng_state(parts.backend))
        if not weighting.exact and parts.groups.world.broadcast_object(drew_noise):
            model.eval()  # Noise that is not dropout, such as NEFTune's, hid the answer.
            weighting = _find(session, gradients, batch)
    model.zero_grad()
    return weighting


def weighting_by_values(session: Session, batch: Any) -> Weighting:
    """For evaluation, where there may be no gradients."""
    with repeatable(session.trainer.model, session.parts.backend), torch.no_grad():
        return _find(session, lambda sample: _loss(session, sample).cpu(), batch)


def _find(session: Session, measure: Callable[[Any], torch.Tensor], batch: Any) -> Weighting:
    with session.parts.full_precision():
        found = find_weighting(
            measure,
            batch,
            session.trainer.label_names,
            stock_loss=session.has_stock_loss(),
            half_precision=session.has_half_precision_weights(),
        )
    return session.parts.groups.world.broadcast_object(found)


def _loss(session: Session, batch: Any) -> torch.Tensor:
    trainer, private = session.trainer, session.private
    items = private.items_in(batch)
    with trainer.compute_loss_context_manager():
        loss = trainer.compute_loss(trainer.model, private.prepare_inputs(batch), num_items_in_batch=items)
    return torch.mean(loss)
