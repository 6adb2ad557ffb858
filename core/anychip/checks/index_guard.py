"""Raises on the host for an index or a target that is out of range, which on a device may end the process."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
#: Those that take a tensor, a dimension and the indices along it.
_ALONG_A_DIMENSION = {
    getattr(aten, name + in_place)
    for name in ("scatter", "scatter_add", "scatter_reduce", "index_add", "index_copy")
    for in_place in ("", "_")
} | {aten.gather, aten.index_select}
_BY_A_LIST = {aten.index, aten.index_put, aten.index_put_}
_LOSSES = {aten.nll_loss_forward, aten.nll_loss2d_forward}
#: Each with its lowest target.
_MARGIN_LOSSES = {aten.multi_margin_loss: 0, aten.multilabel_margin_loss_forward: -1}
#: A tensor of indices or targets in a call, with its lowest and its highest valid value.
_Range = tuple[torch.Tensor, int, int]


class IndexGuard(TorchDispatchMode):
    """A probe makes up labels such as -100, which a loss of the user's own may use as indices."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None) -> Any:
        operator = getattr(func, "overloadpacket", None)
        for indices, lowest, highest in (*_index_ranges(operator, args), *_target_ranges(operator, args)):
            if not hasattr(indices, "placements") and ((indices < lowest) | (indices > highest)).any():
                raise IndexError(f"an index or target of {func} is out of range: it must be {lowest} to {highest}")
        return func(*args, **(kwargs or {}))


def _index_ranges(operator: object, args: Any) -> Iterator[_Range]:
    if operator in _ALONG_A_DIMENSION and args[0].ndim:
        yield args[2], 0, args[0].shape[args[1]] - 1
    elif operator in (aten.index_fill, aten.index_fill_) and args[0].ndim:
        yield args[2], -args[0].shape[args[1]], args[0].shape[args[1]] - 1
    elif operator is aten.take:
        yield args[1], -args[0].numel(), args[0].numel() - 1
    elif operator is aten.embedding:
        yield args[1], 0, len(args[0]) - 1
    elif operator in _BY_A_LIST:
        dimension = 0
        for indices in args[1]:
            is_mask = indices is not None and indices.dtype in (torch.bool, torch.uint8)
            if indices is not None and not is_mask:
                yield indices, -args[0].shape[dimension], args[0].shape[dimension] - 1
            dimension += indices.ndim if is_mask else 1


def _target_ranges(operator: object, args: Any) -> Iterator[_Range]:
    if operator is aten.binary_cross_entropy:
        yield args[1], 0, 1
    elif operator in _MARGIN_LOSSES and args[0].ndim:
        yield args[1], _MARGIN_LOSSES[operator], args[0].shape[-1] - 1
    elif operator in _LOSSES:
        scores, targets, ignored = args[0], args[1], args[4]
        yield targets.masked_fill(targets == ignored, 0), 0, scores.shape[min(1, scores.ndim - 1)] - 1
