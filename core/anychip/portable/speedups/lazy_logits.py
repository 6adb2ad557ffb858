"""Logits that are computed only when something reads them, and for a cross-entropy only where there is a label."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol, cast

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from anychip.portable.speedups.chunked_loss import IGNORED, Head, widened
from anychip.portable.tensor.exchange import eager

_DESCRIBING = {"shape", "size", "ndim", "dim", "numel", "len", "dtype", "device", "layout", "is_floating_point"}
_DESCRIBING |= {"requires_grad", "grad_fn", "hash"}
_FOR_EACH_LOGIT = {"add", "radd", "sub", "mul", "rmul", "div", "truediv", "tanh", "sigmoid", "float", "to"}
_FOR_EACH_LOGIT |= {"clone"}  # DDP clones a model's outputs when it searches for unused weights.
_REARRANGING = {"view", "reshape", "flatten", "getitem"}


class Reader(Protocol):
    def cross_entropy(self, recipe: "Recipe", targets: Tensor, *, mean: bool) -> Tensor | None:
        """Compute the loss without the full logits, or return `None` if they are needed."""

    def note(self, logits: "LazyLogits") -> None:
        """Called for each new lazy tensor."""

    def note_lost_gradient(self) -> None:
        """Called if an `autograd.Function` took or returned a lazy tensor, and so is not linked to the real one."""


@dataclass(frozen=True)
class Recipe:
    """How to compute any row of some logits."""

    head: Head
    #: One row for each position that the head was given.
    hidden: Tensor
    #: On the host, and shaped like the logits with a vocabulary of one: the row of `hidden` that each comes from.
    rows: Tensor


class LazyLogits(Tensor):
    """Notes what is done to each logit or to the order of positions. Any other use computes the real tensor.

    Its own data is NaN, so that code which gets past `__torch_function__` cannot mistake it for logits.
    """

    #: Has the logits' shape, type and device, and one element of data.
    _blank: Tensor
    _recipe: Recipe
    _reader: Reader
    _compute: Callable[[], Tensor]
    _real: Tensor | None

    @classmethod
    def of(cls, recipe: Recipe, tokens: int, dtype: torch.dtype, compute: Callable[[], Tensor], reader: Reader) -> Any:
        shape = (*recipe.rows.shape[:-1], tokens)
        data = torch.full((), torch.nan, dtype=dtype, device="cpu")
        if torch.is_grad_enabled():
            data.requires_grad_().register_hook(partial(_report_gradient, reader))
        lazy = data.expand(shape).as_subclass(cls)
        blank = recipe.hidden.new_empty((), dtype=dtype).expand(shape)
        vars(lazy).update(_blank=blank, _recipe=recipe, _reader=reader, _compute=compute, _real=None)
        reader.note(lazy)
        return lazy

    def computed(self) -> Tensor:
        if self._real is None:
            with torch._C.DisableTorchFunctionSubclass():
                if isinstance(self.grad_fn, BackwardCFunction):
                    self._reader.note_lost_gradient()
            self._real = self._compute()
        return self._real

    @classmethod
    @eager
    def __torch_function__(
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        keywords = kwargs or {}
        is_lazy = args and isinstance(args[0], LazyLogits) and args[0]._real is None
        if is_lazy and (result := args[0]._lazily(func, args[1:], keywords)) is not NotImplemented:
            return result
        args, keywords = tree_map_only(LazyLogits, LazyLogits.computed, (args, keywords))
        return func(*args, **keywords)

    def _lazily(self, func: Any, others: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__
        name = name[2:-2] if name.startswith("__") else name
        if name in _DESCRIBING:
            return func(self._blank, *others, **keywords)
        if name == "contiguous":
            return self
        if func is functional.cross_entropy:
            return self._cross_entropy(*others, **keywords)
        if name in _FOR_EACH_LOGIT and "out" not in keywords:
            return self._for_each_logit(func, others, keywords)
        if name in _REARRANGING and not keywords:
            return self._rearranged(func, others, is_index=name == "getitem")
        return NotImplemented

    def _cross_entropy(self, target: Tensor, reduction: str = "mean", **options: object) -> Any:
        is_plain = options.pop("ignore_index", IGNORED) == IGNORED and options.pop("label_smoothing", 0) == 0
        is_plain = is_plain and reduction != "none" and all(each is None for each in options.values())
        if not is_plain or self._blank.ndim != 2 or target.shape != self._blank.shape[:1]:
            return NotImplemented
        loss = self._reader.cross_entropy(self._recipe, target, mean=reduction == "mean")
        return NotImplemented if loss is None else loss

    def _for_each_logit(self, func: Any, others: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        operands = [each for each in (*others, *keywords.values()) if isinstance(each, Tensor)]
        if any(isinstance(each, LazyLogits) or each.requires_grad or each.shape[:-1].numel() > 1 for each in operands):
            return NotImplemented
        step = partial(_call, func, others, keywords)
        before = self._blank.new_empty(0, self._blank.shape[-1])
        if (after := step(before)) is before:
            return self
        if (after.shape, after.device) != (before.shape, before.device) or not after.is_floating_point():
            return NotImplemented
        is_widening = func.__name__ in ("float", "to") and after.dtype is torch.float32
        head = replace(self._recipe.head, steps=(*self._recipe.head.steps, widened if is_widening else step))
        return self._derived(replace(self._recipe, head=head), after.dtype, step)

    def _rearranged(self, func: Any, others: Sequence[Any], *, is_index: bool) -> Any:
        index = others[0] if is_index and isinstance(others[0], tuple) else others
        if not all(isinstance(each, slice | type(...) if is_index else int | Sequence) for each in index):
            return NotImplemented
        if (shape := func(self._blank, *others).shape)[-1] != self._blank.shape[-1]:
            return NotImplemented
        rows = func(self._recipe.rows, *others) if is_index else self._recipe.rows.reshape(*shape[:-1], 1)
        # Not `view`, since a `contiguous` before it was passed over.
        step = partial(_call, func, others, {}) if is_index else partial(_call, Tensor.reshape, (shape,), {})
        return self._derived(replace(self._recipe, rows=rows), self._blank.dtype, step)

    def _derived(self, recipe: Recipe, dtype: torch.dtype, step: Callable[[Tensor], Tensor]) -> Any:
        compute = torch.set_grad_enabled(torch.is_grad_enabled())(lambda: step(self.computed()))
        return LazyLogits.of(recipe, self._blank.shape[-1], dtype, compute, self._reader)


def _report_gradient(reader: Reader, gradient: Tensor | None) -> None:
    if gradient is not None:
        reader.note_lost_gradient()


def _call(func: Callable[..., Tensor], others: Sequence[Any], keywords: Mapping[str, Any], logits: Tensor) -> Tensor:
    if getattr(Tensor, func.__name__, None) is func:  # By name, since sharded logits are no `Tensor`.
        return cast(Tensor, getattr(logits, func.__name__)(*others, **keywords))
    return func(logits, *others, **keywords)
