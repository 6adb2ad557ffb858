"""Records what flows through each module, to find where two passes first differ."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from anychip.batching.tensors import Batch, tensors_in
from anychip.checks.probe import relative
from anychip.checks.sketches import sketch

_SKETCH_SIZE = 4096

#: A module's name, the number of the call, and the number of the output.
Key = tuple[str, int, int]


@dataclass(frozen=True)
class _Sketch:
    shape: torch.Size
    values: torch.Tensor

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_Sketch":
        return cls(tensor.shape, sketch(tensor.cpu(), _SKETCH_SIZE))

    def error(self, other: "_Sketch | None") -> float:
        """The other's relative error. Under tensor parallel it may be a shard, which says nothing."""
        if other is None or other.shape != self.shape:
            return 0.0
        finite = self.values.abs() < 1e30  # Masks hold the least number of their type.
        return relative(float((other.values - self.values)[finite].norm()), float(self.values[finite].norm()))


class Trace:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._outputs: dict[Key, _Sketch] = {}
        self._gradients: dict[Key, _Sketch] = {}
        #: The module whose backward pass gives an output its gradient.
        self._users: dict[Key, str] = {}
        self._makers: dict[torch.Tensor, Key] = {}
        self._calls: Counter[str] = Counter()

    @contextmanager
    def recording(self) -> Iterator[None]:
        for table in (self._outputs, self._gradients, self._calls):
            table.clear()
        with ExitStack() as hooks:
            hooks.callback(self._makers.clear)
            for name, module in self._model.named_modules():
                hooks.enter_context(module.register_forward_hook(partial(self._note, name), with_kwargs=True))
            yield

    def _note(self, name: str, module: nn.Module, args: Batch, keywords: Batch, output: Batch) -> None:
        self._calls[name] += 1
        fresh = [tensor for tensor in _floats(output) if tensor not in self._makers]
        if fresh and next(module.children(), None) is None:
            self._users.update({self._makers[t]: name for t in _floats((args, keywords)) if t in self._makers})
        for number, tensor in enumerate(fresh):
            key = self._makers[tensor] = (name, self._calls[name], number)
            self._outputs[key] = _Sketch.of(tensor)
            self._users[key] = name.rpartition(".")[0]
            if tensor.requires_grad:
                tensor.register_hook(partial(self._note_gradient, key))

    def _note_gradient(self, key: Key, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            self._gradients[key] = _Sketch.of(gradient)

    def unscale(self, loss_scale: float) -> None:
        for each in self._gradients.values():
            each.values.div_(loss_scale)

    def first_difference(self, other: "Trace", limit: float, wrong_weights: Collection[str]) -> tuple[str, str] | None:
        """The first module that differs, and in which pass. `wrong_weights` names those with wrong gradients."""
        for key, ours in self._outputs.items():
            if ours.error(other._outputs.get(key)) > limit:
                return key[0], "forward"
        for key, ours in self._gradients.items():
            if ours.error(other._gradients.get(key)) > limit:
                return self._users[key], "backward"
            if key[0] in wrong_weights:
                return key[0], "backward"
        return None


def _floats(data: Batch) -> list[torch.Tensor]:
    """The dense floating-point tensors, without distributed ones, since reading those would communicate."""
    tensors = (tensor for tensor in tensors_in(data) if not hasattr(tensor, "placements"))
    return [tensor for tensor in tensors if tensor.is_floating_point() and not tensor.is_sparse]
