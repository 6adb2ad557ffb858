"""Runs a known family's layers on the real tokens alone."""

from functools import partial
from typing import Any

from torch.utils.checkpoint import checkpoint

from anychip.contracts import Speedup, SpeedupContext
from anychip.portable.speedups.bodies import BodySpeedup, watched
from anychip.portable.speedups.inspection import has_hooks, is_stock
from anychip.portable.speedups.packed_attention import Packed
from anychip.portable.speedups.packed_families import FAMILIES


class Packing(BodySpeedup):
    def __init__(self, context: SpeedupContext, scores_per_group: int, fused_dropout: bool) -> None:
        super().__init__(context.model)
        self._costs = (scores_per_group, fused_dropout)
        self._only_first = {
            body: type(owner).__name__.endswith("ForSequenceClassification") and is_stock(owner)
            for body, owner in self.owners.items()
        }

    def compute(self, body: Any, forward: Any, inputs: dict[str, Any], lengths: list[int], trial: bool) -> Any:
        family, (rows, width) = FAMILIES[body.config.model_type], inputs["input_ids"].shape
        # A trial's rows are too short to show a window, so it is never left to one.
        if width > (getattr(body.config, "sliding_window", None) or width):
            return forward(**inputs)
        packed = Packed(lengths, width, inputs["input_ids"].device, *self._costs)
        layers = family.layers(body)
        only_first = family.classifies_by_first and self._only_first[body] and not has_hooks(body)
        tokens, shared = family.embed(body, inputs, packed)
        for layer in layers:
            run = family.run_layer
            if layer.training and any(vars(layer).get(f"{kind}_checkpointing") for kind in ("gradient", "activation")):
                run = partial(checkpoint, run, use_reentrant=False)
            tokens = run(layer, tokens, packed, shared, only_first and layer is layers[-1])
        if family.final_norm:
            tokens = getattr(body, family.final_norm)(tokens)
        places = packed.places[packed.firsts] if only_first else packed.places
        hidden = self.blank(tokens, (rows * width, tokens.shape[-1]), trial).index_copy_(0, places, tokens)
        outputs = {"last_hidden_state": hidden.view(rows, width, -1)}
        if getattr(body, "pooler", None) is not None:
            outputs["pooler_output"] = body.pooler(outputs["last_hidden_state"])
        return family.output(**outputs)


def create(context: SpeedupContext, scores_per_group: int, fused_dropout: bool) -> Speedup | str:
    speedup = Packing(context, scores_per_group, fused_dropout)
    if not speedup.owners or any(body.config.model_type not in FAMILIES for body in speedup.owners):
        return f"it is written for {', '.join(FAMILIES)}"
    for body in speedup.owners:
        # Their forward methods are not called.
        layers = FAMILIES[body.config.model_type].layers(body)
        skipped = [body, *layers, *(m for m in body.modules() if type(m).__name__.endswith("Attention"))]
        if watched(body) or not all(map(is_stock, skipped)):
            return "the model's layers have hooks, or code of their own"
    return speedup
