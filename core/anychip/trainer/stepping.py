"""One optimizer step, whose gradient is that of all its rows as one batch."""

import warnings
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import nn

from anychip.batching import Step, StepLayout, any_batch
from anychip.batching.padding import Padding
from anychip.errors import AnychipError
from anychip.parity import Weighting, unlabelled
from anychip.runtime.updater import Updater, Verdict
from anychip.trainer.loss_trials import padding_for, weighting_for
from anychip.trainer.mixed_precision import autocast_forward
from anychip.trainer.session import Session


@dataclass(frozen=True)
class Piece:
    batch: Any
    #: Its part in the step's loss; 0 for one that only keeps this process in step with the others.
    share: float


class Stepper:
    def __init__(
        self, session: Session, updater: Updater, layout: StepLayout, weighting: Weighting | None, cleanup: ExitStack
    ) -> None:
        self.weighting = weighting
        self._session = session
        self._trainer = session.trainer
        self._parts = session.parts
        self._settings = session.settings()
        self._placed = session.placed()
        self._updater = updater
        self._cleanup = cleanup
        self._layout = layout
        self._module: nn.Module | None = None
        self._padding = Padding()
        if weighting is not None:
            self._record_weighting(weighting)

    def run(self, step: Step) -> Verdict | None:
        """The verdict holds the loss and the gradients' norm. A step without labels gives `None`, and does nothing."""
        trainer = self._trainer
        if not (pieces := self._weigh(step)):
            return None
        if self._module is None:
            self._padding = self._find_padding(pieces[0].batch)
            self._module = self._wrap_model()
        loss = torch.zeros((), device=self._parts.backend.device)
        for index, piece in enumerate(pieces, start=1):
            trainer.accelerator.sync_gradients = last = index == len(pieces)
            with nullcontext() if last else self._placed.no_sync():
                piece_loss = self._backward(self._module, piece)
            if piece.share:
                loss += piece_loss
                trainer.current_flos += float(trainer.floating_point_ops(piece.batch))
            if self._layout.accumulation > 1:
                self._parts.backend.end_step()  # Else a lazy device compiles each combination of shapes.
            if not last:
                self._session.notify("on_substep_end")
        self._parts.groups.data.all_reduce(loss)

        weights = list(dict.fromkeys([*trainer.model.parameters(), *self._updater.optimized()]))
        grad_norm = self._updater.finish_gradients(weights, self._settings.max_grad_norm)
        verdict = self._updater.judge(loss, grad_norm)
        self._session.notify("on_pre_optimizer_step")
        self._updater.step(verdict)
        trainer.accelerator.optimizer_step_was_skipped = not verdict.goes_ahead
        self._session.notify("on_optimizer_step")
        for weight in weights:
            weight.grad = None
        self._parts.backend.end_step()
        return verdict

    def _weigh(self, step: Step) -> list[Piece]:
        """This process's pieces. Every process gets as many, since a forward pass may communicate."""
        group = self._parts.groups.data
        labelled = [batch for batch in step.pieces if not unlabelled(batch, self._trainer.label_names)]
        if group.size == 1 and len(step.pieces) == 1:
            return [Piece(batch, 1.0) for batch in labelled]
        self.weighting = self.weighting or self._find_weighting(labelled)
        if self.weighting is None:
            return []

        counts = [self.weighting.count(*piece) for piece in zip(step.pieces, step.piece_rows, strict=True)]
        active = [(batch, count) for batch, count in zip(step.pieces, counts, strict=True) if count]
        in_my_place = [len(active) * (rank == group.rank) for rank in range(group.size)]
        total, with_labels, *actives = map(int, group.sum_numbers([sum(counts), len(labelled), *in_my_place]))
        if not (total and with_labels):
            return []
        pieces = [Piece(batch, self.weighting.share(count, total)) for batch, count in active]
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
            batch = self._padding.apply(piece.batch).batch
            loss = trainer.training_step(module, batch, self._session.private.items_in(batch))
            if calls == trainer.accelerator.backward_calls and (parts.loss_scale or piece.share != 1):
                raise AnychipError(
                    "training_step did not call self.accelerator.backward(loss), which weights and scales the "
                    "loss. Call that in place of loss.backward()."
                )
        finally:
            parts.share.set()
        return parts.weighted(loss.detach().float().mean(), factor)

    def _step_divides_loss(self) -> bool:
        trainer = self._trainer
        if hasattr(transformers.Trainer, "loss_is_scaled_for_ga") and trainer.loss_is_scaled_for_ga is not None:
            return not trainer.loss_is_scaled_for_ga
        return trainer.compute_loss_func is None

    def _wrap_model(self) -> nn.Module:
        """Not before the loss has been tried, which data parallel would take for a step."""
        module = self._placed.for_training(self._settings.data_parallel)
        self._cleanup.callback(self._placed.stop_training)
        if self._settings.compile is not None:
            module = self._parts.backend.compile(module, self._settings.compile)
        self._cleanup.enter_context(autocast_forward(module, self._parts))
        self._trainer.model_wrapped = module
        self._cleanup.callback(setattr, self._trainer, "model_wrapped", self._trainer.model)
        return module

    def _find_padding(self, batch: Any) -> Padding:
        layout = self._layout
        wanted = self._session.wanted_padding(min(layout.piece_rows, -(-layout.step_rows // layout.processes)))
        if not wanted:
            return wanted
        return padding_for(self._session, any_batch([batch], self._parts.groups.data), wanted, training=True)

    def _find_weighting(self, batches: list[Any]) -> Weighting | None:
        if (weighting := weighting_for(self._session, batches, training=True)) is None:
            return None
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
