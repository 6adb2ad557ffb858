"""Watches a custom loss for a cross-entropy that does not count every label alike."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from anychip.batching.tensors import IGNORED, Batch
from anychip.checks.weighting import Weighting


class CrossEntropyWatch(TorchFunctionMode):
    """Notes class weights and ignored classes, which a sample may lack, so that comparing its halves would not tell."""

    def __init__(self) -> None:
        super().__init__()
        #: For each mean that was taken: its targets, its class weights, and the class that it ignores.
        self._seen: list[tuple[torch.Tensor, tuple[float, ...], int]] = []

    def __torch_function__(self, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (functional.cross_entropy, functional.nll_loss) and not args[1].is_floating_point():
            (scores, targets), weights, ignored = args, kwargs["weight"], kwargs["ignore_index"]
            # Question answering ignores the position past its last, which is no class.
            is_label = targets.ndim > 1 or ignored != scores.shape[min(1, scores.ndim - 1)]
            if is_label and kwargs["reduction"] == "mean" and (weights is not None or ignored != IGNORED):
                self._seen.append((targets.cpu(), () if weights is None else tuple(weights.tolist()), ignored))
            # A sample marks unlabelled places in the usual way, which this loss would take for a class.
            args = (scores, targets.masked_fill(targets == IGNORED, ignored))
        return func(*args, **kwargs)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watch eagerly, since compiled code would be compiled again for a mode and could not be watched."""
        with torch.compiler.set_stance("force_eager"), self:
            yield

    def weightings(self, batch: Batch, choices: Iterable[Weighting], passes: int) -> list[Weighting]:
        """The choices that count the very labels that were seen, with the class weights that every pass used."""
        uses = Counter(weights for _, weights, _ in self._seen)
        return [
            replace(choice, class_weights=weights, ignored=ignored)
            for choice in choices
            if choice.is_over_labels
            for targets, weights, ignored in self._seen
            if uses[weights] >= passes and _kept(targets, ignored) == _kept(choice.counted(batch), ignored)
        ]


def _kept(labels: torch.Tensor | None, ignored: int) -> list[int]:
    values = [] if labels is None else labels.flatten().tolist()
    return [label for label in values if label not in (IGNORED, ignored)]
