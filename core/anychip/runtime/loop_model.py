"""What `Runtime` keeps of a model whose forward passes the loop calls by itself."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from anychip.batching.tensors import Batch, Columns, map_tensors
from anychip.checks.objective import Objective
from anychip.checks.verification.fallback_losses import FALLBACK_LOSSES, ModelCall
from anychip.checks.verification.verifier import Verifier
from anychip.layout.forward_scope import ForwardScope
from anychip.layout.placed_model import PlacedModel
from anychip.layout.running_statistics import RunningStatistics
from anychip.plan import Plan


class LoopModel:
    def __init__(self, placed: PlacedModel, verifier: Verifier) -> None:
        self.placed = placed
        self.statistics = RunningStatistics(placed.model)
        #: The most examples in a pass of `train_step`, once more have run out of memory.
        self.examples_that_fit: dict[str, int] = {}
        self._verifier = verifier
        self._step_has_begun = False
        self._first_call: ModelCall | None = None
        self._hooks = self._enter_backend_in_forward()
        self._until_verified = ExitStack()
        self._awaits_verification = verifier.is_wanted and any(w.requires_grad for w in placed.model.parameters())
        if self._awaits_verification:
            self._note_first_call()
        self.statistics.remember(is_current=False)

    def _enter_backend_in_forward(self) -> ExitStack:
        """Put forward passes in the backend's context, if it has one, even outside `autocast()`."""
        placed = self.placed
        return ForwardScope(placed.running).attach(placed.model) if placed.needs_device_scope else ExitStack()

    def _note_first_call(self) -> None:
        def note(module: nn.Module, args: tuple[Batch, ...], keywords: Columns) -> None:
            if module is self.placed.model and torch.is_grad_enabled():  # A copy of the model has the hook too.
                self._first_call = map_tensors(lambda tensor: tensor.detach().clone(), ModelCall(args, keywords))
                self._until_verified.close()

        self._until_verified.enter_context(self.placed.model.register_forward_pre_hook(note, with_kwargs=True))

    @contextmanager
    def in_the_engine(self) -> Iterator[None]:
        """Hand the model to the engine, which verifies it and runs it without hooks, since those stop speed-ups."""
        self._awaits_verification, self._first_call = False, None
        self._until_verified.close()
        self._hooks.close()
        try:
            with self.placed.running():
                yield
        finally:
            self._hooks = self._enter_backend_in_forward()

    def verify(self, optimizer: torch.optim.Optimizer, plan: Plan) -> None:
        """Check the model's first inputs against the CPU, just before its first update.

        Any earlier, the check would run inside the loop's autocast, or disturb gradients that are not finished.
        """
        if self._awaits_verification:
            call, objective = self._first_call, Objective(placed=self.placed, optimizer=optimizer)
            with self.in_the_engine():
                self._verifier.verify(objective, call, plan, FALLBACK_LOSSES)

    def begin_step(self) -> None:
        """Remember the running statistics before a step's first forward pass."""
        if not self._step_has_begun and torch.is_grad_enabled():
            self.statistics.remember()
            self._step_has_begun = True

    def end_step(self) -> None:
        """Remember them now in a loop that does not call `autocast()`, and so never begins a step."""
        if not self._step_has_begun:
            self.statistics.remember(is_current=False)
        self._step_has_begun = False
