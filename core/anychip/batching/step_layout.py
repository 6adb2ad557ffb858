"""The arithmetic of a step: which of its examples go to which rank, and in which micro-batches."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class StepLayout:
    #: The examples of one step, over all ranks.
    step_size: int
    #: The most examples in one forward pass.
    micro_batch_size: int
    ranks: int
    #: Leave out a last step that has fewer examples.
    drop_last: bool = False

    @property
    def examples_per_rank(self) -> int:
        return math.ceil(self.step_size / self.ranks)

    @property
    def accumulation(self) -> int:
        return math.ceil(self.examples_per_rank / self.micro_batch_size)

    def step_count(self, examples: int) -> int:
        return examples // self.step_size if self.drop_last else math.ceil(examples / self.step_size)

    def steps(self, examples: Iterable[T]) -> Iterator[list[T]]:
        return (step for step in chunks(examples, self.step_size) if len(step) == self.step_size or not self.drop_last)

    def micro_batches(self, step: Sequence[T], rank: int) -> list[list[T]]:
        """One rank's micro-batches. The ranks' parts differ by one example at most, and may be empty."""
        if len(step) % (self.micro_batch_size * self.ranks) == 0:
            # Dealt out in turn, as by the stock Trainer: a sampler's order may say which rank gets which batch.
            return list(chunks(step, self.micro_batch_size))[rank :: self.ranks]
        each, extra = divmod(len(step), self.ranks)
        start = rank * each + min(rank, extra)
        return list(chunks(step[start : start + each + (rank < extra)], self.micro_batch_size))


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk
