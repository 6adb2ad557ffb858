"""Micro-batches of similar length and similar cost, for `train_sampling_strategy="batch_rebalance"`."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from anychip.batching.step_layout import StepLayout


@dataclass(frozen=True, kw_only=True)
class BalancedLayout(StepLayout):
    """Keeps the steps and the number of micro-batches, but lets one of short examples exceed `micro_batch_size`."""

    #: The length of each example, by its index.
    lengths: Sequence[int] = field(compare=False, repr=False)

    def micro_batches(self, step: Sequence[Any], rank: int) -> list[list[Any]]:
        indices = sorted(step, key=self._length, reverse=True)
        wanted = min(self.accumulation * self.ranks, len(indices))
        # Find the fewest padded tokens for each micro-batch at which that many hold the step.
        budgets = range(self._length(indices[0]), self._padded_tokens(indices) + 1)
        least = bisect_left(budgets, True, key=lambda budget: len(self._filled(indices, budget)) <= wanted)
        batches = self._filled(indices, budgets[least])
        while len(batches) < wanted:
            largest = max((batch for batch in batches if len(batch) > 1), key=self._padded_tokens)
            batches.append(largest[len(largest) // 2 :])
            del largest[len(largest) // 2 :]
        # Micro-batches that run at the same time are close in size, so no rank waits long for another.
        return sorted(batches, key=self._padded_tokens, reverse=True)[rank :: self.ranks]

    def _length(self, index: int) -> int:
        return max(self.lengths[index], 1)

    def _padded_tokens(self, batch: list[int]) -> int:
        return len(batch) * self._length(batch[0])

    def _filled(self, indices: list[int], budget: int) -> list[list[int]]:
        batches, start = [], 0
        while start < len(indices):
            batches.append(indices[start : start + budget // self._length(indices[start])])
            start += len(batches[-1])
        return batches
