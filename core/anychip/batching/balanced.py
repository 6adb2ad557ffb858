"""A step's rows in pieces of like length and like cost, which is `train_sampling_strategy="batch_rebalance"`."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from anychip.batching.layout import StepLayout


@dataclass(frozen=True, kw_only=True)
class BalancedLayout(StepLayout):
    """The steps and the number of pieces are as ever, but a piece of short rows holds more than `piece_rows`."""

    #: The length of each row, by its index.
    lengths: Sequence[int] = field(compare=False, repr=False)

    def pieces(self, step: Sequence[Any], rank: int) -> list[list[Any]]:
        rows = sorted(step, key=self._length, reverse=True)
        wanted = min(self.accumulation * self.processes, len(rows))
        # The least size of a piece at which that many hold the step.
        sizes = range(self._length(rows[0]), self._padded_size(rows) + 1)
        pieces = self._filled(rows, sizes[bisect_left(sizes, True, key=lambda s: len(self._filled(rows, s)) <= wanted)])
        while len(pieces) < wanted:
            largest = max((piece for piece in pieces if len(piece) > 1), key=self._padded_size)
            pieces.append(largest[len(largest) // 2 :])
            del largest[len(largest) // 2 :]
        # Pieces that run at the same time are neighbours in size, so no process waits long for another.
        return sorted(pieces, key=self._padded_size, reverse=True)[rank :: self.processes]

    def _length(self, row: int) -> int:
        return max(self.lengths[row], 1)

    def _padded_size(self, piece: list[int]) -> int:
        return len(piece) * self._length(piece[0])

    def _filled(self, rows: list[int], size: int) -> list[list[int]]:
        pieces, start = [], 0
        while start < len(rows):
            pieces.append(rows[start : start + size // self._length(rows[start])])
            start += len(pieces[-1])
        return pieces
