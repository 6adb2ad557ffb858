"""Runs a known family's layers on the real tokens alone."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.utils.generic import ModelOutput

from anychip.attributes import replaced
from anychip.contracts import Pass, Speedup, SpeedupContext
from anychip.portable.speedups.bodies import BodySpeedup, Forward, body_of, has_layer_hooks, positions_read
from anychip.portable.speedups.inspection import has_hooks, is_stock, pretrained_models
from anychip.portable.speedups.packed_attention import PackedBatch
from anychip.portable.speedups.packed_families import FAMILIES


class Packing(BodySpeedup):
    def __init__(self, context: SpeedupContext, scores_per_group: int, fused_dropout: bool) -> None:
        super().__init__(context.model)
        self._costs = (scores_per_group, fused_dropout)
        self._skipped = {body: _skipped_modules(body) for body in self.owners}
        self._classifiers = {
            body: owner
            for body, owner in self.owners.items()
            if type(owner).__name__.endswith("ForSequenceClassification") and is_stock(owner)
        }
        #: The bodies whose own classifier is running. Any other caller may read any token.
        self._classifying: set[PreTrainedModel] = set()

    @contextmanager
    def for_pass(self, how: Pass) -> Iterator[None]:
        with super().for_pass(how), ExitStack() as stack:
            for body, owner in self._classifiers.items():
                stack.enter_context(replaced(owner, forward=self._marking_as_classifying(body, owner.forward)))
            yield

    def _marking_as_classifying(self, body: PreTrainedModel, forward: Callable[..., object]) -> Callable[..., object]:
        @wraps(forward)
        def classify(*args: object, **keywords: object) -> object:
            with replaced(self, _classifying={body}):
                return forward(*args, **keywords)

        return classify

    def _tokens_read(self, body: PreTrainedModel, packed: PackedBatch) -> Tensor | None:
        """Return the tokens whose output is read, which are all that the last layer computes, or `None` for all."""
        if FAMILIES[body.config.model_type].classifies_by_first:
            return packed.firsts if body in self._classifying else None
        if (positions := positions_read(body)) is None:
            return None
        read = positions.flatten().to(packed.places.device)[packed.places].nonzero()[:, 0]
        return read if len(read) else None

    def compute(
        self, body: PreTrainedModel, forward: Forward, inputs: dict[str, Tensor], lengths: list[int], probe: bool
    ) -> ModelOutput:
        family, (batch_size, width) = FAMILIES[body.config.model_type], inputs["input_ids"].shape
        # Packing ignores sliding windows, and a probe's examples are too short to reveal that.
        windowed = width > (getattr(body.config, "sliding_window", None) or width)
        if windowed or not all(map(is_stock, self._skipped[body])):  # A callback may change a layer at any step.
            return forward(**inputs)
        packed = PackedBatch(lengths, width, inputs["input_ids"].device, *self._costs)
        layers = family.layers(body)
        read = None if has_hooks(body) else self._tokens_read(body, packed)
        tokens, shared = family.embed(body, inputs, packed)
        for layer in layers:
            run = family.run_layer
            if layer.training and any(vars(layer).get(f"{kind}_checkpointing") for kind in ("gradient", "activation")):
                run = partial(checkpoint, run, use_reentrant=False)
            tokens = run(layer, tokens, packed, shared, read if layer is layers[-1] else None)
        if family.final_norm:
            tokens = getattr(body, family.final_norm)(tokens)
        places = packed.places if read is None else packed.places[read]
        hidden = self.filler(tokens, (batch_size * width, tokens.shape[-1]), probe).index_copy_(0, places, tokens)
        outputs = {"last_hidden_state": hidden.view(batch_size, width, -1)}
        if (pooler := getattr(body, "pooler", None)) is not None:
            outputs["pooler_output"] = pooler(outputs["last_hidden_state"])
        return family.output(**outputs)


def _skipped_modules(body: PreTrainedModel) -> list[nn.Module]:
    """List the layers and attention modules whose own `forward` packing bypasses."""
    attentions = (module for module in body.modules() if type(module).__name__.endswith("Attention"))
    return [*FAMILIES[body.config.model_type].layers(body), *attentions]


def _has_own_attention(body: PreTrainedModel) -> bool:
    function = ALL_ATTENTION_FUNCTIONS.get(body.config._attn_implementation)
    return function is not None and not str(getattr(function, "__module__", "")).startswith("transformers.")


def create(context: SpeedupContext, scores_per_group: int, fused_dropout: bool) -> Speedup | str:
    bodies = [body_of(owner) for owner in pretrained_models(context.model)]
    if not bodies or any(body.config.model_type not in FAMILIES for body in bodies):
        return f"it is written for {', '.join(FAMILIES)}"
    for body in bodies:
        if has_layer_hooks(body) or _has_own_attention(body) or not all(map(is_stock, (body, *_skipped_modules(body)))):
            return "the model's layers have hooks, or code of their own"
    return Packing(context, scores_per_group, fused_dropout)
