"""Spares a weight that the head and the embeddings share a second full gradient."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from anychip.attributes import replaced


class _TiedWeight(torch.autograd.Function):
    """Aliases a tied weight for the head and the embeddings, and adds the embeddings' sparse gradient in place.

    Autograd would copy the head's full gradient to add those few rows to it.
    """

    @staticmethod
    def forward(context: FunctionCtx, weight: Tensor) -> tuple[Tensor, Tensor]:
        context.set_materialize_grads(False)
        return weight.detach(), weight.detach()

    @staticmethod
    def backward(context: FunctionCtx, dense: Tensor | None, sparse: Tensor | None) -> Tensor | None:
        if sparse is None:
            return dense
        return sparse.to_dense() if dense is None else dense.add_(sparse)


_aliases: Callable[[Tensor], tuple[Tensor, Tensor]] = _TiedWeight.apply


@contextmanager
def sharing_one_gradient(head: nn.Linear, embeddings: Sequence[nn.Embedding]) -> Iterator[None]:
    """The context of a forward pass in which those `embeddings` that are tied to the head get sparse gradients."""
    weight = head.weight
    tied = [each for each in embeddings if each.weight is weight]
    with ExitStack() as stack:
        # A device would be read to size a sparse gradient, and half precision would lose a frequent token's terms.
        if tied and weight.requires_grad and weight.is_cpu and weight.dtype is torch.float32:
            for_head, for_embeddings = _aliases(weight)
            stack.enter_context(replaced(head, weight=for_head))
            for each in tied:
                stack.enter_context(replaced(each, weight=for_embeddings, sparse=True))
        yield
