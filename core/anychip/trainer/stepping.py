"""One optimizer step, whose gradient is that of all its rows as one batch."""

import math
import warnings
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import nn

from anychip.batching import Step, any_batch
from anychip.errors import AnychipError
from anychip.parity import Weighting, unlabelled
from anychip.runtime.updater import Updater
from anychip.trainer.loss_trials import weighting_by_gradients
from anychip.trainer.mixed_precision import autocast_forward
from anychip.trainer.session import Session


@dataclass(frozen=True)
class Piece:
    batch: Any
    #: Its part in the step's loss; 0 for one that only keeps this process in step with the others.
    share: float


@dataclass(frozen=True)
class Outcome:
    loss: float
    grad_norm: float

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


class Stepper:
    def __init__(self, session: Session, updater: Updater, weighting: Weighting | None, cleanup: ExitStack) -> None:
        self.weighting = weighting
        self._session = session
        self._trainer = session.trainer
        self._parts = session.parts
        self._settings = session.settings()
        self._placed = session.placed()
        self._updater = updater
        self._cleanup = cleanup
        self._module: nn.Module | None = None
        if weighting is not None:
            self._record_weighting(weighting)

    def run(self, step: Step) -> Outcome | None:
        """Returns `None`, and changes nothing, if the step has no label."""
        trainer = self._trainer
        if not (pieces := self._weigh(step)):
            return None
        module = self._module = self._module or self._wrap_model()
        loss = torch.zeros((), device=self._parts.backend.device)
        for index, piece in enumerate(pieces, start=1):
            trainer.accelerator.sync_gradients = last = index == len(pieces)
            with nullcontext() if last else self._placed.no_sync():
                piece_loss = self._backward(module, piece)
            if piece.share:
                loss += piece_loss
                trainer.current_flos += float(trainer.floating_point_ops(piece.batch))
            if not last:
                self._session.notify("on_substep_end")
        self._parts.groups.data.all_reduce(loss)

        weights = list(dict.fromkeys([*trainer.model.parameters(), *self._updater.optimized()]))
        grad_norm = self._updater.finish_gradients(weights, self._settings.max_grad_norm)
        outcome = Outcome(loss.item(), grad_norm)
        self._session.notify("on_pre_optimizer_step")
        self._updater.step(outcome.finite)
        trainer.accelerator.optimizer_step_was_skipped = not outcome.finite
        self._session.notify("on_optimizer_step")
        for weight in weights:
            weight.grad = None
        return outcome

    def _weigh(self, step: Step) -> list[Piece]:
        """This process's pieces. Every process gets as many, since a forward pass may communicate."""
        group = self._parts.groups.data
        labelled = [batch for batch in step.pieces if not unlabelled(batch, self._trainer.label_names)]
        if group.size == 1 and len(step.pieces) == 1:
            return [Piece(batch, 1.0) for batch in labelled]
        if self.weighting is None:
            if (sample := any_batch(labelled, group)) is None:
                return []
            self.weighting = self._find_weighting(sample)

        counts = [self.weighting.count(*piece) for piece in zip(step.pieces, step.piece_rows, strict=True)]
        active = [(batch, count) for batch, count in zip(step.pieces, counts, strict=True) if count]
        table = torch.zeros((3, group.size), dtype=torch.int64)
        table[:, group.rank] = torch.tensor([sum(counts), len(active), len(labelled)])
        totals, actives, with_labels = group.all_reduce(self._parts.backend.move(table)).tolist()
        if not (any(totals) and any(with_labels)):
            return []
        pieces = [Piece(batch, self.weighting.share(count, sum(totals))) for batch, count in active]
        own = [batch for batch, _ in active]
        spare = own[0] if all(actives) else any_batch(own, group)
        return pieces + [Piece(spare, 0.0)] * (max(actives) - len(pieces))

    def _backward(self, module: nn.Module, piece: Piece) -> torch.Tensor:
        """Returns the piece's part of the step's loss."""
        trainer, parts = self._trainer, self._parts
        # training_step divides by the accumulation, here and in most subclasses; the weight takes that back.
        trainer.current_gradient_accumulation_steps = self._settings.accumulation
        factor = piece.share * (self._settings.accumulation if self._step_divides_loss() else 1)
        parts.share.set(factor * parts.groups.data.size, spare=not piece.share)
        calls = trainer.accelerator.backward_calls
        try:
            loss = trainer.training_step(module, piece.batch, self._session.private.items_in(piece.batch))
            if calls == trainer.accelerator.backward_calls and (parts.loss_scale or piece.share != 1):
                raise AnychipError(
                    "training_step did not call self.accelerator.backward(loss), which weights and scales the "
                    "loss. Call that in place of loss.backward()."
                )
        finally:
            parts.share.set()
        return loss.detach().float().mean() * factor  # type: ignore[no-any-return]

    def _step_divides_loss(self) -> bool:
        trainer = self._trainer
        if hasattr(transformers.Trainer, "loss_is_scaled_for_ga") and trainer.loss_is_scaled_for_ga is not None:
            return not trainer.loss_is_scaled_for_ga
        return trainer.compute_loss_func is None

    def _wrap_model(self) -> nn.Module:
        """Not before the loss has been tried, which data parallel would take for a step."""
        module: Any = self._placed.for_training(self._settings.data_parallel)
        self._cleanup.callback(self._placed.stop_training)
        if self._settings.compile is not None:
            module = torch.compile(module, **self._settings.compile)
        self._cleanup.enter_context(autocast_forward(module, self._parts))
        self._trainer.model_wrapped = module
        self._cleanup.callback(setattr, self._trainer, "model_wrapped", self._trainer.model)
        return module  # type: ignore[no-any-return]

    def _find_weighting(self, batch: Any) -> Weighting:
        weighting = weighting_by_gradients(self._session, batch)
        self._record_weighting(weighting)
        if not weighting.exact:
            warnings.warn(
                f"The loss is taken as {weighting}: {self._session.plan['loss'].reason}. For a result that no "
                "layout changes, train in one process without accumulation.",
                stacklevel=2,
            )
        return weighting

    def _record_weighting(self, weighting: Weighting) -> None:
        reasons = {
            True: "pieces weighted so gave the gradient of the whole, on a few rows",
            False: "it depends on the whole batch, so each piece is its own batch and the result varies with them",
            None: "it could not be tried on a few rows, so each piece is its own batch",
        }
        self._session.plan.record("loss", str(weighting), reasons[weighting.exact])
