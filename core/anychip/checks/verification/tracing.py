"""Records what flows through each module, to find where two passes first part."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from anychip.batching import leaves
from anychip.checks.verification.tolerances import relative

_SKETCH_SIZE = 4096

#: A module's name, the number of the call, and the number of the output.
Key = tuple[str, int, int]


@dataclass(frozen=True)
class _Sketch:
    shape: torch.Size
    values: torch.Tensor

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_Sketch":
        flat = tensor.detach().cpu().reshape(-1)
        return cls(tensor.shape, flat[:: len(flat) // _SKETCH_SIZE | 1].float().clone())

    def error(self, other: "_Sketch | None") -> float:
        """Under tensor parallel a module has only a part of its output, which says nothing."""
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

    def _note(self, name: str, module: nn.Module, args: Any, keywords: Any, output: Any) -> None:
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
        for sketch in self._gradients.values():
            sketch.values.div_(loss_scale)

    def first_difference(self, other: "Trace", limit: float, wrong_weights: Collection[str]) -> tuple[str, str] | None:
        """The module and the direction. `wrong_weights` are the modules whose weights' gradients differ."""
        for key, sketch in self._outputs.items():
            if sketch.error(other._outputs.get(key)) > limit:
                return key[0], "forward"
        for key, sketch in self._gradients.items():
            if sketch.error(other._gradients.get(key)) > limit:
                return self._users[key], "backward"
            if key[0] in wrong_weights:
                return key[0], "backward"
        return None


def _floats(data: Any) -> list[torch.Tensor]:
    """A distributed tensor is left out, since reading it would communicate."""
    tensors = (leaf for leaf in leaves(data) if isinstance(leaf, torch.Tensor) and not hasattr(leaf, "placements"))
    return [tensor for tensor in tensors if tensor.is_floating_point() and not tensor.is_sparse]
