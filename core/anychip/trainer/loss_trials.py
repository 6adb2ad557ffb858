"""Tries a Trainer's loss on a few rows, to learn how it may be cut and padded. All processes try the same rows."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from anychip.batching import any_batch, leaves, same_values
from anychip.batching.padding import Padded, Padding
from anychip.checks import LabelRules, Weighting, find_weighting, gradient_sketch, harmless_padding, pooled, repeatable
from anychip.checks.padding import reads_padding, row_with_and_without_padding, widths
from anychip.checks.samples import samples
from anychip.randomness import rng_state
from anychip.trainer.session import Session

T = TypeVar("T")


@dataclass(frozen=True)
class Subject:
    """The model, or its twin on the host."""

    session: Session
    model: nn.Module
    training: bool

    def measure(self, batch: Any) -> torch.Tensor:
        """The gradients in training, and the loss in evaluation."""
        trainer = self.session.trainer
        if not self.training and self.session.overrides("prediction_step"):  # Its loss is the one that is reported.
            return torch.mean(trainer.prediction_step(self.model, batch, True)[0]).cpu()
        inputs = self._inputs(batch)
        items = self.session.private.items_in(batch, None if self.model is trainer.model else torch.device("cpu"))
        self.model.zero_grad()
        with torch.set_grad_enabled(self.training), trainer.compute_loss_context_manager():
            loss = torch.mean(trainer.compute_loss(self.model, inputs, num_items_in_batch=items))
        if not self.training:
            return loss.cpu()
        loss.backward()
        return gradient_sketch(self.model, self.session.placed().sharding.local)

    def measure_padded(self, padded: Padded) -> torch.Tensor:
        """Rows to predict have no loss, so their first output stands in for it."""
        if self.training or any(name in padded.batch for name in self.session.trainer.label_names):
            return self.measure(padded.batch)
        with torch.no_grad():
            output: torch.Tensor = next(leaves(self.model(**self._inputs(padded.batch)))).cpu()
        return torch.as_tensor(padded.trim(output))

    def _inputs(self, batch: Mapping[str, Any]) -> Any:
        return self.session.private.prepare_inputs(batch) if self.model is self.session.trainer.model else dict(batch)


def weighting_for(session: Session, batches: list[Any], *, training: bool) -> Weighting | None:
    """`batches` are this process's that have labels. Gives `None` if no process has any."""
    everyone = session.parts.groups.data.all_gather_object(pooled(batches))
    if (batch := pooled([theirs for theirs in everyone if theirs is not None])) is None:
        return None
    batch = session.collated_again(batches, training=training) or batch
    classes = getattr(getattr(session.trainer.model, "config", None), "num_labels", 0)
    classifies = session.has_stock_model() and type(session.base_model()).__name__.endswith("Classification")
    rules = LabelRules(session.has_stock_model(), classes if classifies else 0, not session.has_stock_loss())
    padded_row, half_precision = _row_that_the_layout_pads(session, batches), session.has_half_precision_weights()

    def attempt(subject: Subject) -> Weighting:
        measure = subject.measure
        found = find_weighting(measure, batch, session.trainer.label_names, rules, half_precision=half_precision)
        if found.exact and padded_row and reads_padding(measure, padded_row, half_precision=half_precision):
            return replace(found, exact=False)
        return found

    return _try(session, training, attempt, lambda found: found.exact)


def _row_that_the_layout_pads(session: Session, batches: list[Any]) -> tuple[Any, Any] | None:
    """None where all pieces have one width, as with padding to a fixed length."""
    own = (widths(batches), row_with_and_without_padding(batches, session.wanted_padding(1)))
    everyone = session.parts.groups.data.all_gather_object(own)
    varies = len({width for theirs, _ in everyone for width in theirs}) > 1
    return next((rows for _, rows in everyone if rows and varies), None)


def padding_for(session: Session, batch: Any, wanted: Padding, *, training: bool) -> Padding:
    """The part of the backend's padding that leaves the loss as it is. The plan says what that is."""
    if not session.parts.backend.capabilities.real_results:
        return wanted  # Nothing can be read, and this is what most real runs will need compiled.

    def attempt(subject: Subject) -> Padding | None:
        half_precision = session.has_half_precision_weights()
        return harmless_padding(subject.measure_padded, batch, wanted, half_precision=half_precision)

    found = _try(session, training, attempt, lambda found: None if found is None else found == wanted)
    padding = Padding() if found is None else found
    lengths = padding.multiple != 1 and isinstance(batch, Mapping) and padding.sequences(batch)
    used = [name for name, on in {"lengths": lengths, "rows": padding.rows}.items() if on]
    reason = "the backend wants few shapes, and this left the loss as it was on a few rows"
    if padding != wanted:
        why = "it could not be tried" if found is None else "more would change the loss"
        reason = f"the backend wants few shapes, but {why}; pad to one length yourself to spare it"
    session.plan.record("padding" if training else "evaluation padding", " and ".join(used) or "none", reason)
    return padding


class _Listening(TorchDispatchMode):
    heard = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.heard = self.heard or "c10d" in func.namespace
        return func(*args, **(kwargs or {}))


def loss_communicates(session: Session, batch: Any, *, training: bool) -> bool:
    """Whether a pass waits for the other processes, as one that gathers negatives or metrics does."""
    shared = session.collated_again([batch], training=training) or any_batch([batch], session.parts.groups.data)
    sample = next(samples(shared, None, LabelRules()), None)
    listening = _Listening()  # type: ignore[no-untyped-call]
    with undisturbed(session, session.trainer.model, training), listening, suppress(Exception):
        Subject(session, session.trainer.model, training).measure(sample.pieces[0] if sample else batch)
    return any(session.parts.groups.world.all_gather_object(listening.heard))


def _try(session: Session, training: bool, attempt: Callable[[Subject], T], passed: Callable[[T], bool | None]) -> T:
    """`passed` gives `None` for a trial that could not be run, which is then tried on the next subject."""
    backend, world = session.parts.backend, session.parts.groups.world
    for model in _models(session):
        with undisturbed(session, model, training):
            before = rng_state(backend)
            found = world.broadcast_object(attempt(Subject(session, model, training)))
            drew_noise = training and not same_values(before, rng_state(backend))
            if not passed(found) and world.broadcast_object(drew_noise):
                model.eval()  # Noise that is not dropout, such as NEFTune's, hid the answer.
                found = world.broadcast_object(attempt(Subject(session, model, training)))
        if passed(found) is not None:
            break
    return found


@contextmanager
def undisturbed(session: Session, model: nn.Module, training: bool) -> Iterator[None]:
    with repeatable(model, session.parts.backend), session.parts.full_precision(), session.on_trial():
        model.train(training)
        yield
    model.zero_grad()


def _models(session: Session) -> Iterator[nn.Module]:
    """A device that compiles each shape would spend minutes on a trial, so a twin on the host goes first."""
    model, placed = session.trainer.model, session.placed()
    plain = all(placed.sharding.local(weight) is weight for weight in model.parameters())
    if session.parts.backend.capabilities.static_shapes and plain:
        twins: dict[int, Any] = {id(buffer): buffer.cpu().clone() for buffer in model.buffers()}
        twins.update({id(p): nn.Parameter(p.detach().cpu(), p.requires_grad) for p in model.parameters()})
        yield copy.deepcopy(model, twins)
    yield model
