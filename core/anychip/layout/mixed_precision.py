"""The run's precision, with its loss scale and a way to suspend it."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from weakref import WeakSet

import torch
from torch import nn

from anychip.attributes import replaced
from anychip.batching.tensors import map_tensors
from anychip.contracts import Precision
from anychip.layout.forward_scope import ForwardScope
from anychip.layout.loss_scale import LossScale

HALF_PRECISION = (torch.float16, torch.bfloat16)


class _Completed(Precision):
    """Gives the contract's defaults to a plugin's precision that does not inherit them."""

    def __init__(self, partial_precision: Precision) -> None:
        names = [name for name in vars(Precision) if not name.startswith("_") and hasattr(partial_precision, name)]
        vars(self).update({name: getattr(partial_precision, name) for name in names})


class MixedPrecision:
    def __init__(self, name: str, implementation: Precision) -> None:
        self.name = name
        self.implementation = implementation if isinstance(implementation, Precision) else _Completed(implementation)
        self.loss_scale = LossScale() if implementation.needs_loss_scaling else None
        #: The models that the implementation has converted.
        self.converted: WeakSet[nn.Module] = WeakSet()
        self._remembered: dict[str, object] = {}

    @property
    def scale(self) -> float:
        """The factor on the loss, and so on the gradients until they are unscaled."""
        return self.loss_scale.scale if self.loss_scale else 1.0

    @property
    def converts_modules(self) -> bool:
        return getattr(self.implementation.convert, "__func__", None) is not Precision.convert

    @property
    def follows_steps(self) -> bool:
        """Whether it has state or work of its own, for which the host must know if a step was skipped."""
        after_step = getattr(self.implementation.after_step, "__func__", None)
        return bool(self._remembered) or after_step is not Precision.after_step

    def remember_state(self) -> None:
        """Note the state that a skipped step goes back to."""
        state = self.implementation.state_dict()
        self._remembered = copy.deepcopy(state) if state else {}

    def end_step(self, models: Iterable[nn.Module], *, was_skipped: bool) -> None:
        if not was_skipped:
            for model in models:
                self.implementation.after_step(model)
            self.remember_state()
        elif self._remembered:
            self.implementation.load_state_dict(copy.deepcopy(self._remembered))
        if self.loss_scale:
            self.loss_scale.update(not was_skipped)

    @contextmanager
    def restoring_state(self) -> Iterator[None]:
        """A context whose passes leave no trace in the precision's state."""
        state = copy.deepcopy(self.implementation.state_dict())
        try:
            yield
        finally:
            if state:
                self.implementation.load_state_dict(state)

    def autocast(self) -> AbstractContextManager[object]:
        return self.implementation.autocast()

    @contextmanager
    def autocast_forward(self, model: nn.Module, wrapper: nn.Module | None = None) -> Iterator[None]:
        """Autocast only the model's forward pass, with outputs in fp32, as the stock Trainer does.

        A `wrapper` enters autocast in the model's place, so that `torch.compile` need not trace the entering.
        """
        outer = ForwardScope(self.autocast, partial(map_tensors, widened))
        inner = ForwardScope(self.autocast, partial(map_tensors, widened), unless_inside=outer)
        with ExitStack() as hooks:
            if self.name != "fp32":
                hooks.enter_context(inner.attach(model))
                hooks.enter_context(nullcontext() if wrapper is None or wrapper is model else outer.attach(wrapper))
            yield

    def suspended(self) -> AbstractContextManager[None]:
        """A context in which nothing is autocast or scaled."""
        return replaced(self, implementation=Precision(), loss_scale=None)


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in HALF_PRECISION else tensor
