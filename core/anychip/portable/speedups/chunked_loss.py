"""Computes a language model's head and cross-entropy for a chunk of positions at a time, keeping no logits."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from anychip.portable.tensor.activation import ShardedActivation, gather_all
from anychip.portable.tensor.vocabulary_loss import sharded_losses

IGNORED = -100

Transform = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Head:
    """Makes logits from hidden states."""

    project: Transform
    #: The type in which it multiplies.
    dtype: torch.dtype
    #: The weight and the bias, if `project` is a plain linear layer.
    linear: tuple[Tensor, Tensor | None] | None = None
    #: What the model then does to each logit, such as scaling or soft-capping. These have no trained weights.
    steps: tuple[Transform, ...] = ()
    #: A context in which a head that is sharded by vocabulary does not gather its logits.
    keeping_shards: Callable[[], AbstractContextManager[object]] = nullcontext

    def finish(self, projected: Tensor) -> Tensor:
        return reduce(lambda logits, step: step(logits), self.steps, projected)


def widened(logits: Tensor) -> Tensor:
    return logits.float()


def summed_loss(head: Head, hidden: Tensor, targets: Tensor, chunk: int) -> Tensor:
    """Sum the cross-entropy of any head. Backward computes each chunk's logits again, but for the last one's."""

    def loss_of(tokens: Tensor, wanted: Tensor) -> Tensor:
        with head.keeping_shards():
            logits = head.finish(head.project(tokens)).float()
        if isinstance(logits, ShardedActivation) and not logits.is_gathered:
            return sharded_losses(logits, wanted, IGNORED).sum()
        return functional.cross_entropy(gather_all(logits), wanted, reduction="sum")

    *first, last = zip(hidden.split(chunk), targets.split(chunk), strict=True)
    return torch.stack([*(checkpoint(loss_of, *each, use_reentrant=False) for each in first), loss_of(*last)]).sum()


def summed_linear_loss(head: Head, hidden: Tensor, targets: Tensor, chunk: int, divisor: Tensor | int) -> Tensor:
    """Sum the cross-entropy of a linear head, and compute each logit only once. No target may be ignored.

    It is fastest if the caller then divides the sum by `divisor`.
    """
    assert head.linear is not None
    inputs = [each if each is None or torch.is_grad_enabled() else each.detach() for each in (hidden, *head.linear)]
    return _linear_loss(*inputs, targets, head, chunk, 1 / divisor)


class _LinearLoss(torch.autograd.Function):
    """Computes the gradients in the forward pass, already multiplied by the factor that backward is expected to get."""

    @staticmethod
    def forward(
        context: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        head: Head,
        chunk: int,
        expected: Tensor | float,
    ) -> Tensor:
        context.save_for_backward(hidden, weight, bias, targets)
        context.settings = (head, chunk, expected, context.needs_input_grad[:3])
        loss, context.gradients = _loss_and_gradients(hidden, weight, bias, targets, *context.settings)
        return loss

    @staticmethod
    @once_differentiable
    def backward(context: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        # Dropping this reference lets autograd adopt the gradients without a copy. A second backward makes new ones.
        gradients, context.gradients = context.gradients, None
        gradients = gradients or _loss_and_gradients(*context.saved_tensors, *context.settings)[1]
        correction = factor / context.settings[2]
        if not (correction.is_cpu and correction == 1):
            gradients = [None if each is None else each.mul_(correction) for each in gradients]
        return *gradients, None, None, None, None


_linear_loss: Callable[..., Tensor] = _LinearLoss.apply


def _loss_and_gradients(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    head: Head,
    chunk: int,
    factor: Tensor | float,
    needed: Iterable[bool],
) -> tuple[Tensor, list[Tensor | None]]:
    """Products are in the head's type, and sums over chunks in fp32."""
    of_hidden, of_weight, of_bias = needed
    hidden, weight, bias = hidden.to(head.dtype), weight.to(head.dtype), None if bias is None else bias.to(head.dtype)
    loss, for_hidden, for_weight, for_bias = hidden.new_zeros((), dtype=torch.float32), [], None, None
    for tokens, wanted in zip(hidden.split(chunk), targets[:, None].split(chunk), strict=True):
        summed, slopes = _loss_and_slopes(functional.linear(tokens, weight, bias), wanted, head, any(needed))
        loss += summed
        if of_hidden:
            for_hidden.append(torch.mm(slopes, weight).float() * factor)
        if of_weight:
            for_weight = _add_product(for_weight, slopes.t(), tokens * factor, is_only=len(hidden) <= chunk)
        if of_bias:
            for_bias = slopes.sum(0, dtype=torch.float32) * factor + (0 if for_bias is None else for_bias)
        del slopes  # Else two chunks' logits would be held at once.
    return loss, [torch.cat(for_hidden) if of_hidden else None, for_weight, for_bias]


def _loss_and_slopes(projected: Tensor, wanted: Tensor, head: Head, differentiate: bool) -> tuple[Tensor, Tensor]:
    """Return the summed loss and, if asked to `differentiate`, its gradient by `projected`, which is overwritten."""
    with torch.set_grad_enabled(differentiate):
        logits = head.finish(projected.requires_grad_(differentiate and bool(head.steps)))
    scores = logits.detach().to(torch.float32, copy=bool(head.steps))
    scores = torch.log_softmax(scores, 1, out=scores)
    loss = -scores.gather(1, wanted).sum()
    if not differentiate:
        return loss, scores
    slopes = scores.exp_().scatter_add_(1, wanted, scores.new_full(wanted.shape, -1)).to(logits.dtype)
    return loss, torch.autograd.grad(logits, projected, slopes)[0] if head.steps else slopes


def _add_product(total: Tensor | None, left: Tensor, right: Tensor, *, is_only: bool) -> Tensor:
    if total is None:
        return torch.mm(left, right) if is_only else torch.mm(left, right).float()
    if left.dtype is torch.float32:
        return total.addmm_(left, right)
    # In blocks no larger than a chunk of logits, since the product cannot be added to another type as it is made.
    rows = max(1, left.numel() // right.shape[1])
    for block, part in zip(total.split(rows), left.split(rows), strict=True):
        block.add_(torch.mm(part, right))
    return total
