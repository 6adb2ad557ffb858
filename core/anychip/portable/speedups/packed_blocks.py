"""Packs the tokens on their way into a model's blocks, and pads them again after the last."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from anychip.attributes import replaced
from anychip.portable.speedups.packed_attention import masks_among
from anychip.portable.speedups.packed_tokens import PackedTokens


class _PackingBlock(nn.Module):
    """Takes a block's place in its list. Unlike a hook, it stays outside the block's checkpointing and compiling."""

    def __init__(self, block: nn.Module, call: Callable[..., object]) -> None:
        # It is made for each pass, and has no state of its own to set up.
        vars(self).update(_block=block, _call=call)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._block, name)

    def __call__(self, *args: object, **keywords: object) -> object:
        return self._call(self._block, *args, **keywords)


class PackedBlocks:
    """One call of a body. Its embeddings, positions and final norm still see the padded batch."""

    def __init__(
        self,
        tokens: PackedTokens,
        make_filler: Callable[[Tensor, tuple[int, int]], Tensor],
        read: Tensor | None,
        encoded: tuple[Tensor, PackedTokens] | None,
    ) -> None:
        """`read` has the indices of the only tokens whose output is read. `encoded` is an encoder's padded output."""
        self._tokens, self._make_filler, self._read = tokens, make_filler, read
        #: By the identity of each padded tensor, that tensor and its packed form. The blocks share most arguments.
        self._packed = {} if encoded is None else {id(encoded[0]): (encoded[0], encoded[1].pack(encoded[0]))}
        self._is_packed = False

    @contextmanager
    def applied(self, blocks: nn.ModuleList, *, may_skip_blocks: bool) -> Iterator[None]:
        """With `may_skip_blocks` any block may be the last, so the tokens are padded again after each."""
        calls = [self._call_last if may_skip_blocks else self._call] * (len(blocks) - 1) + [self._call_last]
        members = zip(blocks.named_children(), calls, strict=True)
        with replaced(blocks, _modules={name: _PackingBlock(block, call) for (name, block), call in members}):
            yield

    def _pack(self, value: object) -> object:
        if type(value) is tuple:
            return tuple(map(self._pack, value))
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self._packed and self._tokens.is_padded(value):
            self._packed[id(value)] = (value, self._tokens.pack(value))
        return self._packed.get(id(value), (None, value))[1]

    def _call(self, block: nn.Module, hidden: Tensor, *args: object, **keywords: object) -> Any:
        if not masks_among(*args, *keywords.values()):
            raise ValueError("the model does not make its mask through transformers' interface")
        if not self._is_packed:
            hidden, self._is_packed = self._tokens.pack(hidden), True
        if keywords.get("cache_position") is not None:
            keywords["cache_position"] = self._tokens.positions
        return block(hidden, *map(self._pack, args), **{name: self._pack(each) for name, each in keywords.items()})

    def _call_last(self, block: nn.Module, *args: Any, **keywords: Any) -> object:
        output, tokens = self._call(block, *args, **keywords), self._tokens
        hidden, self._is_packed = output if isinstance(output, Tensor) else output[0], False
        filler = self._make_filler(hidden, (len(tokens.lengths) * tokens.width, hidden.shape[-1]))
        padded = tokens.unpack(hidden, filler, self._read)
        return padded if isinstance(output, Tensor) else (padded, *output[1:])
