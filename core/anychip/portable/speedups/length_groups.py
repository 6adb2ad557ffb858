"""Runs any model's body on groups of examples of similar length, each trimmed to its longest."""

import math
from collections.abc import Iterator, Mapping

import torch
from transformers import PreTrainedModel
from transformers.utils.generic import ModelOutput

from anychip.contracts import Speedup, SpeedupContext
from anychip.portable.speedups.bodies import BodySpeedup, Forward, groups

_CACHES = ("past_key_values", "cache")
# Beyond these, rotary embeddings may be stretched by the batch's width, which a probe's short examples cannot show.
_USUAL_WIDTHS = ("max_position_embeddings", "original_max_position_embeddings")


class LengthGroups(BodySpeedup):
    def __init__(self, context: SpeedupContext, tokens_per_group: int) -> None:
        super().__init__(context)
        self._tokens_per_group = tokens_per_group
        self._usual_widths = {body: min(_usual_widths(body.config.to_dict()), default=math.inf) for body in self.owners}

    def compute(
        self, body: PreTrainedModel, forward: Forward, inputs: dict[str, torch.Tensor], lengths: list[int], probe: bool
    ) -> ModelOutput:
        order = sorted(range(len(lengths)), key=lambda example: -lengths[example])
        spans = groups([lengths[example] for example in order], float, 0 if probe else self._tokens_per_group)
        batch_size, width = inputs["input_ids"].shape
        if width > self._usual_widths[body] or (len(spans) == 1 and max(lengths) == width):
            return forward(**inputs)
        members = [[order[place] for place in span] for span in spans]
        outputs = [forward(**{n: v[group, : lengths[group[0]]] for n, v in inputs.items()}) for group in members]
        if others := outputs[0].keys() - {"last_hidden_state", "pooler_output", *_CACHES}:
            raise ValueError(f"the model's body also gives {min(others)}")
        first = outputs[0]["last_hidden_state"]
        joined = {"last_hidden_state": self.filler(first, (batch_size, width, first.shape[-1]), probe)}
        for group, output in zip(members, outputs, strict=True):
            joined["last_hidden_state"][group, : lengths[group[0]]] = output["last_hidden_state"]
        if "pooler_output" in outputs[0]:
            pooled = torch.cat([output["pooler_output"] for output in outputs])
            joined["pooler_output"] = pooled[torch.tensor(order).argsort().to(pooled.device)]
        return type(outputs[0])(**joined)


def _usual_widths(settings: Mapping[str, object]) -> Iterator[int]:
    """Search nested settings too: those of rotary embeddings, of each kind of layer, and of a text model."""
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _usual_widths(value)
        elif name in _USUAL_WIDTHS and isinstance(value, int) and value > 0:
            yield value


def create(context: SpeedupContext, tokens_per_group: int) -> Speedup | str:
    speedup = LengthGroups(context, tokens_per_group)
    if any(vars(module).get("attention_type") == "block_sparse" for module in context.model.modules()):
        return "short examples would switch the model from sparse to full attention for good"
    return speedup.refusal() or speedup
