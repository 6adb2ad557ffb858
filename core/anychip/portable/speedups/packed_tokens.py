"""Where the real tokens of a right-padded batch go when they are packed into one sequence."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor


class PackedTokens:
    """The examples follow each other, longest first. All indices are computed on the host."""

    def __init__(self, lengths: list[int], width: int, to_device: Callable[[Tensor], Tensor]) -> None:
        self.lengths, self.width, self.count, self.to_device = lengths, width, sum(lengths), to_device
        self.order = sorted(range(len(lengths)), key=lambda example: -lengths[example])
        self._lengths, order = torch.tensor(lengths), torch.tensor(self.order)
        sizes = self._lengths[order]
        #: For each example, the index of its first token in the packed sequence.
        self.starts = torch.empty_like(order).index_copy_(0, order, sizes.cumsum(0) - sizes)
        #: For each packed token, its index in the flattened batch.
        self.places = (order[:, None] * width + torch.arange(width))[torch.arange(width) < sizes[:, None]]

    @cached_property
    def _places_on_device(self) -> Tensor:
        return self.to_device(self.places)

    @cached_property
    def positions(self) -> Tensor:
        """Each packed token's position in its example, on the device."""
        return self.to_device(self.places % self.width)

    def is_padded(self, tensor: Tensor) -> bool:
        """Whether a tensor has a value or a vector for each position, of each example or the same for all."""
        return tensor.ndim in (2, 3) and len(tensor) in (1, len(self.lengths)) and tensor.shape[1] == self.width

    def is_packed(self, value: object) -> bool:
        return isinstance(value, Tensor) and value.ndim == 3 and value.shape[:2] == (1, self.count)

    def pack(self, padded: Tensor) -> Tensor:
        """Turn (examples or 1, width, ...) into (1, tokens, ...)."""
        if len(padded) == 1:
            return padded.index_select(1, self.positions)
        return padded.flatten(0, 1).index_select(0, self._places_on_device)[None]

    def unpack(self, packed: Tensor, filler: Tensor, only: Tensor | None = None) -> Tensor:
        """Write the packed tokens, or `only` those at these indices, into a filler of (examples * width, features)."""
        tokens, places = packed[0], self._places_on_device
        if only is not None:
            tokens, places = tokens.index_select(0, only), places.index_select(0, only)
        return filler.index_copy_(0, places, tokens).view(len(self.lengths), self.width, -1)

    def as_batch(self, examples: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Pad some examples to their longest. Return each position's packed index, and which positions are real."""
        lengths = self._lengths[list(examples), None]
        positions = torch.arange(int(lengths.max()))
        return self.starts[list(examples), None] + positions.minimum(lengths - 1), positions < lengths
