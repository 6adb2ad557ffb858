"""Gives a model's own head and loss only the labelled positions, joined into one sequence."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel
from transformers.utils.generic import ModelOutput

from anychip.attributes import replaced
from anychip.contracts import Pass, Speedup, SpeedupContext
from anychip.portable.speedups.bodies import Forward, reading_only
from anychip.portable.speedups.chunked_loss import IGNORED
from anychip.portable.speedups.labelled_places import labelled, places_of
from anychip.portable.speedups.lazy_head import hooks_see_logits, report_standing_aside
from anychip.portable.speedups.pass_wrapper import around_forward

logger = logging.getLogger(__name__)

#: Inputs with a vector for each token that only the body reads. The head might read any other.
_FOR_THE_BODY = ("inputs_embeds", "attention_mask", "position_ids")


class _CompactedHead(Speedup):
    _forward: Callable[..., object]

    def __init__(self, owner: PreTrainedModel, context: SpeedupContext) -> None:
        self._owner, self._body, self._move = owner, owner.base_model, context.backend.move
        self._plan = context.plan
        self._idle: str | None = None

    @contextmanager
    def for_pass(self, how: Pass) -> Iterator[None]:
        self._idle = "the model is given no labels"
        with around_forward(self._owner, self._forward):
            yield
        if not how.trial and hooks_see_logits(self._owner):
            report_standing_aside(self._plan)

    def idle(self) -> str | None:
        return self._idle


def _only_at(places: Tensor, output: ModelOutput) -> ModelOutput:
    compacted = copy(output)
    compacted["last_hidden_state"] = output["last_hidden_state"].flatten(0, 1).index_select(0, places)[None]
    return compacted


class MaskedHead(_CompactedHead):
    """For a masked language model, whose head is more than one layer, when only its loss is read."""

    def _forward(self, forward: Forward, /, *args: object, labels: Tensor | None = None, **keywords: object) -> object:
        if labels is None or hooks_see_logits(self._owner):
            return forward(*args, labels=labels, **keywords)
        self._idle, places = None, self._move(places_of(labelled(labels)))
        with self._body.register_forward_hook(lambda body, inputs, output: _only_at(places, output)):
            return forward(*args, labels=labels.flatten().index_select(0, places)[None], **keywords)


class PatchedHead(_CompactedHead):
    """For a causal model whose `forward` a library has replaced, to return a loss or numbers for each token.

    The outputs are put back at their positions, with zeros between. The probe sees only gradients, so the first call of
    each kind also runs the head on all positions, and compares every output, such as those for metrics.
    """

    def __init__(self, owner: PreTrainedModel, context: SpeedupContext) -> None:
        super().__init__(owner, context)
        self._is_out_of_memory = context.backend.is_out_of_memory
        self._is_exact: dict[object, bool] = {}

    def _forward(self, forward: Forward, /, *args: object, **keywords: Any) -> object:
        if (labels := keywords.get("labels")) is None:
            return forward(*args, **keywords)
        kind = frozenset((name, value if isinstance(value, bool) else type(value)) for name, value in keywords.items())
        output = None
        if self._is_exact.get(kind, True) and _can_compact(keywords) and not hooks_see_logits(self._owner):
            compute = partial(self._compacted, partial(forward, *args, **keywords), labels)
            output = compute(check=False) if kind in self._is_exact else self._or_none(partial(compute, check=True))
            self._is_exact[kind] = output is not None
        if output is not None:
            self._idle = None
            return output
        if self._idle is not None:
            self._idle = "the model's forward is replaced by one whose outputs need the positions without a label"
        return forward(*args, **keywords)

    def _or_none(self, compute: Callable[[], ModelOutput]) -> ModelOutput | None:
        try:
            return compute()
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError | MemoryError) or self._is_out_of_memory(error):
                raise
            logger.debug("The model's forward cannot be given the labelled positions alone", exc_info=True)
            return None

    def _compacted(self, call: Forward, labels: Tensor, *, check: bool) -> ModelOutput:
        predicting, run_body, seen = labelled(labels, shifted=True), self._body.forward, []
        places = places_of(predicting)
        # The forward shifts the labels, so it needs one more position at the end, which predicts nothing.
        places = self._move(torch.cat([places, places[-1:]]))

        def compacting(*args: object, **keywords: object) -> ModelOutput:
            seen.append(run_body(*args, **keywords))
            return _only_at(places, seen[-1])

        targets = functional.pad(labels.flatten().index_select(0, places[:-1] + 1), (1, 0), value=IGNORED)
        with reading_only(self._body, predicting), replaced(self._body, forward=compacting):
            output = call(labels=targets[None])
        output = type(output)(**{name: _spread(each, places[:-1], labels.shape) for name, each in output.items()})
        if check:
            (hidden,) = seen
            with torch.no_grad(), replaced(self._body, forward=lambda *_, **__: hidden):
                _require_equal(output, call())
        return output


def _can_compact(keywords: Mapping[str, Any]) -> bool:
    shape = keywords["labels"].shape
    others = (each for name, each in keywords.items() if isinstance(each, Tensor) and name not in _FOR_THE_BODY)
    is_plain = len(shape) == 2 and shape[1] > 1 and keywords.get("shift_labels") is None
    return is_plain and not any(each.ndim > 2 and each.shape[:2] == shape for each in others)


def _spread(value: object, places: Tensor, shape: torch.Size) -> object:
    """Put numbers for each predicted token back at their `places` in a batch of this `shape`, less its last column."""
    if not isinstance(value, Tensor) or value.shape != (1, len(places)):
        return value
    return value.new_zeros(shape.numel()).index_copy(0, places, value[0]).view(shape)[:, :-1].contiguous()


def _require_equal(found: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    """Loosely, since half precision rounds products of other shapes differently. The probe holds the loss to fp32."""
    for name, wanted in expected.items():
        if not isinstance(wanted, Tensor):
            continue
        if found[name].shape != wanted.shape:
            raise ValueError(f"{name} has another shape")
        given, wanted = found[name].detach().float().nan_to_num(), wanted.float().nan_to_num()
        if (given - wanted).abs().sum() > 0.02 * wanted.abs().sum() + (not expected[name].is_floating_point()):
            raise ValueError(f"{name} has other values")
