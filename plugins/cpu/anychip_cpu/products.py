"""Speeds up large matrix products on AMD processors, where MKL leaves AVX-512 unused and is slow for wide results."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from anychip.contracts import Pass, Speedup, SpeedupContext
from anychip_cpu.instructions import processor_features

_COLUMNS = 384
#: With AVX-512 oneDNN is faster for all but small products. Without it, only wide ones can gain.
_HAS_AVX512 = "avx512f" in processor_features()
_SMALLEST_MATRIX = 2**16 if _HAS_AVX512 else 2**20
_FEWEST_ROWS = 32


def _by_onednn(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.as_tensor(torch.ops.mkldnn._linear_pointwise(left, right.t(), bias, "none", [], ""))


def _in_blocks(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    # oneDNN is faster still, but only if it need not rearrange either side.
    if left.is_contiguous() and right.t().is_contiguous() and left.shape[1] < right.shape[1]:
        return _by_onednn(left, right, bias)
    result = left.new_empty(len(left), right.shape[1])
    # A narrow remainder would cost more than a single full block saves.
    width = _COLUMNS if right.shape[1] >= 2 * _COLUMNS else right.shape[1]
    for block, columns in zip(result.split(width, 1), right.split(width, 1), strict=True):
        torch.matmul(left, columns, out=block)
    return result if bias is None else result.add_(bias)


def _with_rows(matrix: Tensor, rows: int) -> Tensor:
    return matrix if len(matrix) == rows else torch.cat([matrix, matrix.new_zeros(rows - len(matrix), matrix.shape[1])])


def _rounded_up(rows: int) -> int:
    """Round to one of eight sizes for each doubling. oneDNN generates and keeps code for each shape that it meets."""
    step = max(8, 2 ** (rows.bit_length() - 4))
    return -(-rows // step) * step


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
        for_left, for_right, _ = context.needs_input_grad
        context.save_for_backward(left if for_right else None, right if for_left else None)
        context.transposed = not right.is_contiguous()
        # A transposed left side varies in its columns, not in its rows.
        context.by_onednn = _HAS_AVX512 and left.is_contiguous()
        if not context.by_onednn:
            return _in_blocks(left, right, bias)
        # `resize_` drops the added rows without making a view, which a later operation could not change in place.
        return _by_onednn(_with_rows(left, _rounded_up(len(left))), right, bias).resize_(len(left), right.shape[1])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (left, right), rows = context.saved_tensors, len(gradient)
        for_bias = gradient.sum(0) if context.needs_input_grad[2] else None
        multiply: Callable[[Tensor, Tensor], Tensor] = _in_blocks
        if torch.is_grad_enabled():  # For a gradient of a gradient.
            multiply = torch.matmul
        elif context.by_onednn:
            multiply, gradient = _by_onednn, _with_rows(gradient, _rounded_up(rows))
        for_right = None
        if left is not None:  # Laid out as the weight is, so that it need not be copied.
            left = _with_rows(left, len(gradient))
            for_right = multiply(gradient.t(), left).t() if context.transposed else multiply(left.t(), gradient)
        return None if right is None else multiply(gradient, right.t())[:rows], for_right, for_bias


_multiply: Callable[[Tensor, Tensor, Tensor | None], Tensor] = _Product.apply


def _suits(left: Tensor, right: Tensor, bias: Tensor | None, probe: bool, outputs: int) -> bool:
    """Whether the operands are plain fp32 tensors on the CPU, and large enough to gain."""
    if (right.numel() if left.is_contiguous() else max(left.numel(), right.numel())) < _SMALLEST_MATRIX:
        return False
    given = (left, right) if bias is None else (left, right, bias)
    if not all(type(t) in (Tensor, torch.nn.Parameter) and t.is_cpu and t.dtype is torch.float32 for t in given):
        return False
    dense = left.layout is right.layout is torch.strided and left.ndim > 1
    # oneDNN neither broadcasts a bias nor follows its stride.
    is_usual_bias = bias is None or (bias.shape == (outputs,) and bias.is_contiguous())
    if not dense or not is_usual_bias or torch.is_autocast_enabled("cpu"):
        return False
    return left.shape[:-1].numel() >= (1 if probe else _FEWEST_ROWS)


def _can_receive(out: Tensor | None, left: Tensor, right: Tensor) -> bool:
    """Whether copying a product to `out` is all that torch would do. It might resize it, or raise an error."""
    if out is None:
        return True
    return not torch.is_grad_enabled() and out.dtype is left.dtype and out.shape == (len(left), right.shape[1])


class BlockedProducts(Speedup):
    @contextmanager
    def for_pass(self, how: Pass) -> Iterator[None]:
        stock = linear, mm, addmm = functional.linear, torch.mm, torch.addmm

        def our_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
            if weight.ndim != 2 or not _suits(input, weight, bias, how.trial, outputs=len(weight)):
                return linear(input, weight, bias)
            return _multiply(input.flatten(0, -2), weight.t(), bias).view(*input.shape[:-1], -1)

        def ours(original: Callable[..., Tensor], count: int, *args: Tensor, **keywords: Any) -> Tensor:
            if keywords.keys() - {"out"} or len(args) != count:
                return original(*args, **keywords)
            operands = (args[-2], args[-1], args[0] if count == 3 else None)
            suits = args[-1].ndim == 2 and _suits(*operands, how.trial, outputs=args[-1].shape[1])
            if not suits or not _can_receive(out := keywords.get("out"), args[-2], args[-1]):
                return original(*args, **keywords)
            return _multiply(*operands) if out is None else out.copy_(_multiply(*operands))

        functional.linear, torch.mm, torch.addmm = our_linear, partial(ours, mm, 2), partial(ours, addmm, 3)
        try:
            yield
        finally:
            functional.linear, torch.mm, torch.addmm = stock


def create(context: SpeedupContext) -> Speedup | str:
    # Only AMD's have SSE4a.
    if "sse4a" not in processor_features() or not (
        torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    ):
        return "it gains only with MKL on an AMD processor"
    layers = (module for module in context.model.modules() if not isinstance(module, torch.nn.Embedding))
    if not any(
        w.ndim == 2 and w.numel() >= _SMALLEST_MATRIX for layer in layers for w in layer.parameters(recurse=False)
    ):
        return "the model's matrices are too small to gain"
    return BlockedProducts()
