"""An activation that stays sharded in a model's own code for as long as that code treats all its parts alike."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, partialmethod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from anychip.errors import SettingError
from anychip.portable.autocast import autocast_dtype
from anychip.portable.tensor.exchange import Exchange, eager

#: The dimensions that are sharded: the positions of hidden states, and the vocabulary of logits.
POSITIONS, VOCABULARY = -2, -1

_ELEMENT_WISE = {"add", "radd", "sub", "rsub", "mul", "rmul", "neg", "pow", "square", "rsqrt", "tanh", "sigmoid"}
_ELEMENT_WISE |= {"float", "contiguous", "clone"}
#: These take weights, and act on the last dimension.
_FOR_EACH_POSITION = {"linear", "layer_norm", "rms_norm"}
_SAME_AS_THE_SHARD = ("dtype", "device", "ndim", "dim", "requires_grad", "is_floating_point")
_OPERATORS = (
    *("add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "rtruediv", "pow", "neg", "matmul", "rmatmul"),
    *("getitem", "setitem", "iter", "len", "eq", "ne", "lt", "le", "gt", "ge"),
)


class ShardedActivation:
    """Takes a full tensor's place. What is known to be right on a shard runs there, and anything else gathers it.

    It is no subclass of `Tensor`, so that no code can take the shard's data for the full tensor's.
    """

    def __init__(self, shard: Tensor, dim: int, length: int, exchange: Exchange) -> None:
        self._shard, self._dim, self._length, self._exchange = shard, dim, length, exchange
        self._full: Tensor | None = None
        self._for_layers: Tensor | None = None
        self._has_gradient = shard.requires_grad and torch.is_grad_enabled()

    @property
    def is_gathered(self) -> bool:
        return self._full is not None

    @property
    def shape(self) -> torch.Size:
        sizes = list(self._shard.shape)
        sizes[self._dim] = self._length
        return torch.Size(sizes)

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def own_shard(self) -> Tensor:
        """Once it is gathered the full tensor counts, since that may have been changed in place."""
        return self._shard if self._full is None else self._exchange.shard(self._full, self._dim)

    def gathered(self) -> Tensor:
        if self._full is None:
            self._full = self._exchange.gather(self._differentiable(), self._dim, self._length)
        return self._full

    def for_sharded_layers(self) -> Tensor:
        """The full input of column-wise layers. All that read it share one all-gather and one reduce-scatter."""
        if self._full is not None:
            return self._exchange.for_shards(self._full)
        if self._for_layers is None:
            shard = self._differentiable()
            if dtype := autocast_dtype(shard.device.type):
                shard = shard.to(dtype)  # Else each layer would keep its own rounded copy.
            self._for_layers = self._exchange.gather_for_shards(shard, self._dim, self._length)
        return self._for_layers

    def _differentiable(self) -> Tensor:
        if self._has_gradient and not torch.is_grad_enabled():
            remedy = "Drop sequence_parallel" if self._dim == POSITIONS else "Give a tensor_parallel_plan"
            raise SettingError(
                "The model passes a sharded activation to an autograd function or to code without gradients, where "
                f"its gradient would be lost. {remedy}, so that it is not sharded."
            )
        return self._shard

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in _SAME_AS_THE_SHARD:
            return getattr(self._shard, name)
        if callable(getattr(Tensor, name)):
            return partial(self._call_method, name)
        return getattr(self.gathered(), name)

    def _call_method(self, name: str, *args: object, **keywords: object) -> object:
        return _run(name, lambda own, *rest, **more: getattr(own, name)(*rest, **more), (self, *args), keywords)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> object:
        return _run(func.__name__, func, args, kwargs or {})

    def _on_shards(self, name: str, func: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Tensor | None:
        """This rank's shard of the result, or `None` if the operation needs the full tensor."""
        if name in _ELEMENT_WISE and "out" not in keywords:
            return self._apply(func, args, keywords, self._operand)
        # Not by a tensor, whose padding would be zero.
        if name in ("to", "type_as") or (name in ("div", "truediv") and isinstance(args[-1], int | float)):
            return self._apply(func, args, keywords, lambda each: each)
        if not isinstance(args[0], ShardedActivation) or self._dim != POSITIONS:
            return None
        if name == "mean" and (*args[1:], *keywords.values()) == (-1, True):
            return self._shard.mean(-1, keepdim=True)
        if name in _FOR_EACH_POSITION and (name == "linear" or len(args[1]) == 1):
            return self._apply(func, args, keywords, self._exchange.for_shards)
        return self._dropout(*args[1:], **keywords) if func is functional.dropout else None

    def _apply(
        self, func: Callable[..., Tensor], args: Sequence[Any], keywords: Mapping[str, Any], prepare: Any
    ) -> Tensor:
        def on_this_rank(each: object) -> object:
            if isinstance(each, ShardedActivation):
                return each.own_shard()
            return prepare(each) if isinstance(each, Tensor) else each

        return func(*map(on_this_rank, args), **{name: on_this_rank(each) for name, each in keywords.items()})

    def _operand(self, replicated: Tensor) -> Tensor:
        is_broadcast = replicated.ndim < -self._dim or replicated.shape[self._dim] == 1
        return self._exchange.for_shards(replicated) if is_broadcast else self._exchange.shard(replicated, self._dim)

    def _dropout(self, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor | None:
        """Every rank draws the full mask, so that their generators stay in step and their shards' masks differ."""
        if not training or p == 0:
            return self._shard
        if inplace or p == 1:
            return None
        kept = self._exchange.own(self._dim, functional.dropout(self._shard.new_ones(self.shape), p)) != 0
        return self._shard * kept / (1 - p)


@eager
def _run(name: str, func: Callable[..., object], args: Sequence[Any], keywords: Mapping[str, Any]) -> object:
    name = name[2:-2] if name.startswith("__") else name
    first = next((each for each in args if isinstance(each, ShardedActivation)), None)
    if first is not None and not first.is_gathered:
        if name in ("to", "type_as") and args[0] is not first:  # It only lends its type.
            return func(args[0], first._shard, **keywords)
        if (shard := first._on_shards(name, func, args, keywords)) is not None:
            return ShardedActivation(shard, first._dim, first._length, first._exchange)
    args, keywords = gather_all((args, keywords))
    return func(*args, **keywords)


def gather_all(tree: Any) -> Any:
    return tree_map_only(ShardedActivation, ShardedActivation.gathered, tree)


for _name in _OPERATORS:
    setattr(ShardedActivation, f"__{_name}__", partialmethod(ShardedActivation._call_method, f"__{_name}__"))
