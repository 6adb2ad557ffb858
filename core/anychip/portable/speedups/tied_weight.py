"""Spares a weight that embeddings share, with the head or with one another, a second full gradient."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import cast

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
def sharing_one_gradient(head: nn.Module, embeddings: Sequence[nn.Embedding]) -> Iterator[None]:
    """The context of a forward pass in which `embeddings` get sparse gradients if tied to the head or to each other."""
    users: dict[Tensor, list[nn.Module]] = {}
    for layer in [*embeddings, head] if type(head) is nn.Linear else embeddings:
        users.setdefault(cast(Tensor, layer.weight), []).append(layer)
    with ExitStack() as stack:
        for weight, layers in users.items():
            # A device would be read to size a sparse gradient, and half precision would lose a frequent token's terms.
            if len(layers) > 1 and weight.requires_grad and weight.is_cpu and weight.dtype is torch.float32:
                for_head, for_embeddings = _aliases(weight)
                for layer in layers:
                    tied = {"weight": for_head} if layer is head else {"weight": for_embeddings, "sparse": True}
                    stack.enter_context(replaced(layer, **tied))
        yield
