"""Runs what follows the last block's attention only on the tokens whose output is read."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from anychip.portable.attention_interface import attention_layers
from anychip.portable.speedups.packed_attention import PackedMask, masks_among


class NarrowedBlock:
    """Learns the tokens from the mask that its attention layer is given, so it does the same when it is recomputed."""

    def __init__(self, block: nn.Module) -> None:
        (self._attention,) = attention_layers(block)
        self._block, self._layers = block, list(_beside_attention(block))
        self._mask: PackedMask | None = None
        self._narrowed: dict[nn.Module, tuple[Tensor, int]] = {}

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as hooks:
            hooks.callback(self._forget)
            hooks.enter_context(self._block.register_forward_pre_hook(self._forget))
            hooks.enter_context(self._block.register_forward_hook(self._forget))
            hooks.enter_context(self._attention.register_forward_pre_hook(self._note_mask, with_kwargs=True))
            for layer in self._layers:
                hooks.enter_context(layer.register_forward_pre_hook(self._narrow, prepend=True, with_kwargs=True))
                hooks.enter_context(layer.register_forward_hook(self._widen))
            yield

    def _forget(self, *_: object) -> None:
        self._mask = None
        self._narrowed.clear()

    def _note_mask(self, layer: nn.Module, inputs: tuple[object, ...], keywords: dict[str, object]) -> None:
        self._mask = next(iter(masks_among(*inputs, *keywords.values())), None)
        if self._mask is not None:
            self._mask.attended = False

    def _narrow(self, layer: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, object]) -> Any:
        mask = self._mask
        if mask is None or mask.read is None or not mask.attended:
            return None
        if keywords or not all(map(mask.queries.is_packed, inputs)):
            return None
        self._narrowed[layer] = (mask.read, mask.queries.count)
        return tuple(each.index_select(1, mask.read) for each in inputs), keywords

    def _widen(self, layer: nn.Module, inputs: object, output: Any) -> object:
        """Give zeros for the other tokens, so that the block can add its residual."""
        if layer not in self._narrowed:
            return None
        (read, count), few = self._narrowed.pop(layer), output if isinstance(output, Tensor) else output[0]
        wide = few.new_zeros(*few.shape[:-2], count, few.shape[-1]).index_copy_(-2, read, few)
        return wide if isinstance(output, Tensor) else (wide, *output[1:])


def _beside_attention(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the largest parts of a module that have a matrix, and no attention layer inside them."""
    for child in module.children():
        if attention_layers(child):
            yield from _beside_attention(child)
        elif any(weight.ndim > 1 for weight in child.parameters()):
            yield child
