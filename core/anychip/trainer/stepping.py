"""One optimizer step, whose gradient is that of all its rows as one batch."""

from contextlib import ExitStack, nullcontext
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
import transformers
from torch import nn

from anychip.batching import Step, StepLayout, any_batch, leaves
from anychip.batching.padding import Padding
from anychip.checks import Weighting, unlabelled
from anychip.errors import AnychipError, warn
from anychip.randomness import rng_state, set_rng_state
from anychip.runtime.updater import Updater, Verdict
from anychip.trainer.loss_trials import loss_communicates, padding_for, weighting_for
from anychip.trainer.memory import RowLimit
from anychip.trainer.mixed_precision import autocast_forward
from anychip.trainer.run_record import Run
from anychip.trainer.running_statistics import RunningStatistics
from anychip.trainer.session import Session
from anychip.trainer.speedups import Speedups, Verdicts
from anychip.trainer.verifying import verify_first_batch


@dataclass(frozen=True)
class Piece:
    batch: Any
    rows: int
    #: Its part in the step's loss; 0 for one that only keeps this process in step with the others.
    share: float


class Stepper:
    def __init__(self, session: Session, updater: Updater, layout: StepLayout, run: Run, cleanup: ExitStack) -> None:
        self._run = run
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
        self._model_weights = list(session.trainer.model.parameters())
        self._operations: dict[object, float] = {}
        self._limit = RowLimit(session, "training")
        self._counts_its_own = session.overrides("floating_point_ops")
        self._speedups = Speedups(session, training=True, loss_only=True)
        self._statistics = RunningStatistics(session.trainer.model)
        #: Whether the latest step ran out of memory and was redone.
        self.was_split = False
        if run.weighting is not None:
            self._record_weighting(run.weighting)

    def run(self, step: Step) -> Verdict | None:
        """The verdict holds the loss and the gradients' norm. A step without labels gives `None`, and does nothing."""
        trainer, self.was_split = self._trainer, False
        if not (pieces := self._weigh(step)):
            return None
        if self._module is None:
            self._padding = self._find_padding(pieces[0].batch)
            self._limit.find_obstacle(lambda: loss_communicates(self._session, pieces[0].batch, training=True))
            verify_first_batch(self._session, self._padding.apply(pieces[0].batch).batch, self._updater.optimizer)
            self._choose_speedups(pieces[0].batch, len(pieces))
            self._module = self._wrap_model()
        weights = list(dict.fromkeys([*self._model_weights, *self._updater.optimized()]))
        loss = self._gradients(self._module, pieces, weights)
        self._parts.groups.data.all_reduce(loss)

        grad_norm = self._updater.finish_gradients(weights, self._settings.max_grad_norm)
        verdict = self._updater.judge(loss, grad_norm)
        self._session.notify("on_pre_optimizer_step")
        self._updater.step(verdict)
        if not (verdict.is_read and verdict.goes_ahead):
            self._statistics.restore(unless=None if verdict.is_read else verdict.values.isfinite().all())
        trainer.accelerator.optimizer_step_was_skipped = not verdict.goes_ahead
        self._session.notify("on_optimizer_step")
        _clear(weights)
        self._parts.backend.end_step()
        return verdict

    def _gradients(self, module: nn.Module, pieces: list[Piece], weights: list[torch.Tensor]) -> torch.Tensor:
        """Returns this process's part of the loss. If memory runs out, all its passes may be made again."""
        backend, before = self._parts.backend, self._limit.rows
        self._statistics.remember()
        generators = rng_state(backend) if self._limit.retries else {}

        def undo() -> None:
            _clear(weights)
            self._statistics.restore()
            set_rng_state(generators, backend)

        loss = self._limit.run(lambda: self._passes(module, pieces), undo)
        self.was_split = self._limit.rows != before
        return loss

    def _passes(self, module: nn.Module, pieces: list[Piece]) -> torch.Tensor:
        trainer, backend = self._trainer, self._parts.backend
        loss, operations = torch.zeros((), device=backend.device), 0.0
        pieces = [smaller for piece in pieces for smaller in self._within_limit(piece)]
        for index, piece in enumerate(pieces, start=1):
            self._limit.in_hand = (piece.batch, piece.rows)
            trainer.accelerator.sync_gradients = last = index == len(pieces)
            with nullcontext() if last else self._placed.no_sync():
                piece_loss = self._backward(module, piece)
            if piece.share:
                loss += piece_loss
                operations += self._operations_in(piece.batch)
            # Else a lazy device compiles each combination of shapes, or runs out of memory only later.
            if self._layout.accumulation > 1 or self._limit.retries or self._limit.rows:
                backend.end_step()
            if not last:
                self._session.notify("on_substep_end")
        trainer.current_flos += operations
        return loss

    def _operations_in(self, batch: Any) -> float:
        """Kept for each shape, since transformers counts the model's parameters every time."""
        shapes = tuple(leaf.shape for leaf in leaves(batch) if isinstance(leaf, torch.Tensor))
        if shapes not in self._operations or self._counts_its_own:
            self._operations[shapes] = float(self._trainer.floating_point_ops(batch))
        return self._operations[shapes]

    def _within_limit(self, piece: Piece) -> list[Piece]:
        """For a limit that has fallen since the step was weighed. It does not communicate."""
        smaller = self._limit.cut(piece.batch, piece.rows)
        if len(smaller) == 1 or (weighting := self._weighting([piece.batch])) is None:
            return [piece]
        counts = [weighting.count(*each) for each in smaller]
        counted = [(*each, count) for each, count in zip(smaller, counts, strict=True) if count]
        return [Piece(batch, rows, piece.share * weighting.share(count, sum(counts))) for batch, rows, count in counted]

    def _weigh(self, step: Step) -> list[Piece]:
        """This process's pieces. Every process gets as many, since a forward pass may communicate."""
        group = self._parts.groups.data
        loaded = zip(step.pieces, step.piece_rows, strict=True)
        own = [smaller for batch, rows in loaded for smaller in self._limit.cut(batch, rows)]
        labelled = [batch for batch, _ in own if not unlabelled(batch, self._trainer.label_names)]
        if group.size == 1 and len(own) == 1:
            return [Piece(*own[0], 1.0)] if labelled else []
        if (weighting := self._weighting(labelled)) is None:
            return []

        active = [(*each, count) for each in own if (count := weighting.count(*each))]
        in_my_place = [len(active) * (rank == group.rank) for rank in range(group.size)]
        counted = sum(count for *_, count in active)
        total, with_labels, *actives = group.sum_numbers([counted, len(labelled), *in_my_place])
        if not (total and with_labels):
            return []
        pieces = [Piece(batch, rows, weighting.share(count, total)) for batch, rows, count in active]
        spare = pieces[0] if all(actives) else any_batch(pieces, group)
        return pieces + [replace(spare, share=0.0)] * (int(max(actives)) - len(pieces))

    def _backward(self, module: nn.Module, piece: Piece) -> torch.Tensor:
        """Returns the piece's part of the step's loss."""
        trainer, parts = self._trainer, self._parts
        # training_step divides by the accumulation, here and in most subclasses; the weight takes that back.
        trainer.current_gradient_accumulation_steps = self._settings.accumulation
        factor = piece.share * (self._settings.accumulation if self._step_divides_loss() else 1)
        parts.share.set(factor * parts.groups.data.size, spare=not piece.share)
        calls = trainer.accelerator.backward_calls
        try:
            batch = self._padding.at_most(self._limit.rows).apply(piece.batch).batch
            with self._speedups.applied(batch):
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
        module = self._placed.for_training(self._settings.data_parallel, during_backward=not self._limit.retries)
        self._cleanup.callback(self._placed.stop_training)
        if self._settings.compile is not None:
            module = self._parts.backend.compile(module, self._settings.compile)
        self._cleanup.enter_context(autocast_forward(module, self._parts))
        self._trainer.model_wrapped = module
        self._cleanup.callback(setattr, self._trainer, "model_wrapped", self._trainer.model)
        return module

    def _choose_speedups(self, batch: Any, pieces: int) -> None:
        known = Verdicts.from_dict(self._run.speedups) if self._run.speedups else None
        batches = self._parts.groups.world.broadcast_object(pieces * self._trainer.state.max_steps)
        verdicts = self._speedups.choose(batch, batches, known, self._cleanup)
        self._run.speedups = asdict(verdicts) if verdicts else None

    def _find_padding(self, batch: Any) -> Padding:
        layout = self._layout
        wanted = self._session.wanted_padding(min(layout.piece_rows, -(-layout.step_rows // layout.processes)))
        if not wanted:
            return wanted
        return padding_for(self._session, any_batch([batch], self._parts.groups.data), wanted, training=True)

    def _weighting(self, batches: list[Any]) -> Weighting | None:
        """Found when it is first needed, which with several processes is before their first pass."""
        if self._run.weighting or (weighting := weighting_for(self._session, batches, training=True)) is None:
            return self._run.weighting
        self._run.weighting = weighting
        self._record_weighting(weighting)
        if not weighting.exact:
            warn(
                f"The loss is taken as {weighting}: {self._session.plan['loss'].reason}. For a result that no "
                "layout changes, take each step as one batch in one process."
            )
        return weighting

    def _record_weighting(self, weighting: Weighting) -> None:
        reasons = {
            True: "pieces weighted so gave the gradient of the whole, on a few rows",
            False: "it depends on the whole batch or its padding, so the result varies with the pieces",
            None: "it could not be tried on a few rows, so each piece is its own batch",
        }
        self._session.plan.record("loss", str(weighting), reasons[weighting.exact])


def _clear(weights: list[torch.Tensor]) -> None:
    for weight in weights:
        weight.grad = None
