"""Tensors that are read only when they are used, so that a rank can read just its own shard of a weight."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import nn
from torch._C import DisableTorchFunctionSubclass
from torch.utils._pytree import tree_leaves, tree_map_only

#: A part of a tensor: for each dimension, a slice with a start and a stop.
Box = tuple[slice, ...]
#: Returns a part of a tensor, on the host. It may be a view that must not be written to, and of the stored type.
Read = Callable[[Box], torch.Tensor]

#: Set on a weight that was deferred and has been read in full.
WAS_DEFERRED = "_anychip_was_deferred"

_METADATA = {
    *("shape", "size", "ndim", "dim", "__len__", "numel", "nelement", "nbytes", "itemsize", "element_size"),
    *("dtype", "is_floating_point", "is_complex", "layout", "is_sparse", "is_quantized", "is_nested", "is_cuda"),
    *("requires_grad", "requires_grad_", "grad", "grad_fn", "is_leaf", "_use_count"),
}
_VIEWS = {
    *("__getitem__", "chunk", "split", "unbind", "t", "transpose", "permute"),
    *("reshape", "view", "flatten", "unflatten", "squeeze", "unsqueeze"),
}


@dataclass(eq=False)
class _Source:
    """What a deferred tensor shares with those that were detached from it."""

    read: Read
    #: Equal on two ranks if their values are.
    origin: str
    is_weight: bool = False
    value: torch.Tensor | None = None


class DeferredTensor(torch.Tensor):
    """A tensor on the host that holds no memory yet. Using its values turns it into an ordinary tensor, in place.

    Until it becomes a weight, casting, slicing and joining it give other deferred tensors. A weight's own slices
    cannot be deferred, since a script may write to them.
    """

    _source: _Source

    # Its data is on the meta device, so that code which bypasses `__torch_function__` fails at once.
    device, is_cpu, is_meta = torch.device("cpu"), True, False

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name = func.__self__.__name__ if func.__name__ in ("__get__", "__set__") else func.__name__
        kwargs = kwargs or {}
        if name in _METADATA:
            with DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        for each in tensors:
            if isinstance(each, DeferredTensor) and isinstance(each, nn.Parameter):
                each._source.is_weight = True  # So that what is detached from it knows too.
        if all(map(is_unread, tensors)) and (result := _put_off(name, func, args, kwargs)) is not None:
            return result
        if name == "copy_" and len(args) > 1 and is_unread(args[1]):  # So that loading a state dict keeps none of it.
            return func(args[0], materialise(unread_copy(args[1])), *args[2:], **kwargs)
        args, kwargs = tree_map_only(DeferredTensor, _for_use, (args, kwargs))
        return func(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        copy = unread_copy(self)
        return nn.Parameter(copy, self.requires_grad) if isinstance(self, nn.Parameter) else copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        return materialise(self).__reduce_ex__(protocol)


def deferred(read: Read, like: torch.Tensor, origin: str) -> DeferredTensor:
    """A tensor with the shape and the type of `like`."""
    return _with_source(_Source(read, origin), like)


def is_unread(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, DeferredTensor) and tensor._source.value is None


def origin_of(tensor: Any) -> str:
    return str(tensor._source.origin)


def unread_copy(tensor: Any) -> torch.Tensor:
    """An independent tensor of the same values, whose slices are deferred even if this one is a weight."""
    if not is_unread(tensor):
        return materialise(tensor).detach().clone()
    return deferred(tensor._source.read, tensor, tensor._source.origin)


def materialise(tensor: torch.Tensor) -> torch.Tensor:
    """Read a deferred tensor, which stays the same object. Returns `tensor`, which may be of any kind."""
    if isinstance(tensor, DeferredTensor):
        vars(tensor)[WAS_DEFERRED] = isinstance(tensor, nn.Parameter)
        become(tensor, _value_of(tensor))
    return tensor


def _value_of(tensor: DeferredTensor) -> torch.Tensor:
    source = tensor._source
    if source.value is None:
        with torch.inference_mode(False):
            stored = source.read(_all_of(tensor))
            source.value = stored.to(tensor.dtype, copy=True, memory_format=torch.contiguous_format)
    return source.value


def _for_use(tensor: Any) -> torch.Tensor:
    """Read the tensor. While an autograd function has it as an input it cannot change, so its value stands in."""
    return _value_of(tensor) if tensor._use_count() > 1 else materialise(tensor)


def become(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """Give a tensor other data, of any kind and on any device. Ties and optimizers follow, as it stays one object."""
    with torch.inference_mode(False):
        new = nn.Parameter(data, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else data.detach()
    vars(new).update({key: value for key, value in vars(tensor).items() if key not in ("_source", "_is_param")})
    torch.utils.swap_tensors(tensor, new)


def on_meta(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor of the same shape and type without data. Unlike `empty_like`, this does not read a deferred one."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _with_source(source: _Source, like: torch.Tensor) -> DeferredTensor:
    tensor = torch.Tensor._make_subclass(DeferredTensor, on_meta(like))
    tensor._source = source
    return tensor


def _all_of(tensor: torch.Tensor) -> Box:
    return tuple(slice(0, size) for size in tensor.shape)


def _put_off(name: str, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The deferred result of an operation on unread tensors, or `None` if it must be computed now."""
    inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, DeferredTensor)]
    first, origin = inputs[0], " ".join(map(origin_of, inputs))
    if name == "detach":
        return _with_source(first._source, first)
    if name == "contiguous" or (name == "__getitem__" and args[1] is Ellipsis):
        return first
    if name == "to":
        return _cast(first, args[1:], kwargs) if len(inputs) == 1 and not kwargs.get("copy") else None
    if any(each._source.is_weight for each in inputs) or name not in (*_VIEWS, "narrow", "cat", "stack"):
        return None
    meta_args, meta_kwargs = tree_map_only(DeferredTensor, on_meta, (args, kwargs))
    result = func(*meta_args, **meta_kwargs)
    if name == "narrow":
        return deferred(_read_narrowed(*args, **kwargs), result, origin)
    if name in ("cat", "stack"):
        dim = (args[1] if len(args) > 1 else kwargs.get("dim", 0)) % result.ndim
        return deferred(_read_joined(inputs, dim, result.dtype, is_stack=name == "stack"), result, origin)
    view = torch.Tensor.reshape if name == "view" else func  # What is read need not be contiguous.
    return _viewed(first, lambda full: view(full, *args[1:], **kwargs), result)


def _cast(tensor: DeferredTensor, args: Sequence[Any], kwargs: Mapping[str, Any]) -> DeferredTensor | None:
    target = torch.empty(0, dtype=tensor.dtype, device="cpu").to(*args, **kwargs)
    if target.is_cpu and target.dtype is tensor.dtype:
        return tensor
    if target.is_cpu and not tensor._source.is_weight:
        return deferred(_read_in_its_type(tensor), on_meta(tensor).to(target.dtype), origin_of(tensor))
    return None


def _viewed(tensor: DeferredTensor, view: Callable[[torch.Tensor], Any], like: Any) -> Any:
    """Defer one view or several. Those of a mapped file cost nothing, so each is taken of the full tensor."""
    if not isinstance(like, torch.Tensor):
        return tuple(_viewed(tensor, lambda full, n=n: view(full)[n], each) for n, each in enumerate(like))  # type: ignore[misc]
    read, everything = tensor._source.read, _all_of(tensor)
    if like.dtype is not tensor.dtype:
        return None
    return deferred(lambda box: view(read(everything))[box], like, origin_of(tensor))


def _read_in_its_type(tensor: Any) -> Read:
    read, dtype = tensor._source.read, tensor.dtype
    return lambda box: read(box).to(dtype)


def _read_narrowed(input: DeferredTensor, dim: int, start: int, length: int) -> Read:
    read, dim, start = input._source.read, dim % input.ndim, start + input.shape[dim] * (start < 0)
    return lambda box: read(_with_range(box, dim, box[dim].start + start, box[dim].stop + start))


def _read_joined(parts: Sequence[DeferredTensor], dim: int, dtype: torch.dtype, *, is_stack: bool) -> Read:
    reads = [_read_in_its_type(part) for part in parts]
    edges = list(accumulate((1 if is_stack else part.shape[dim] for part in parts), initial=0))

    def read_joined(box: Box) -> torch.Tensor:
        joined = torch.empty([each.stop - each.start for each in box], dtype=dtype, device="cpu")
        for read, (begins, ends) in zip(reads, pairwise(edges), strict=True):
            start, stop = max(box[dim].start, begins), min(box[dim].stop, ends)
            if start < stop:
                place = joined.narrow(dim, start - box[dim].start, stop - start)
                own = box[:dim] + box[dim + 1 :] if is_stack else _with_range(box, dim, start - begins, stop - begins)
                place.copy_(read(own).reshape(place.shape))
        return joined

    return read_joined


def _with_range(box: Box, dim: int, start: int, stop: int) -> Box:
    return (*box[:dim], slice(start, stop), *box[dim + 1 :])
