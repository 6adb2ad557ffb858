"""Chooses how a language model's head and loss are computed only where there is a label."""

from functools import partial

from transformers import PreTrainedModel

from anychip.contracts import Speedup, SpeedupContext
from anychip.portable.blocks import base_model
from anychip.portable.speedups.compacted_head import MaskedHead, PatchedHead
from anychip.portable.speedups.inspection import has_hooks
from anychip.portable.speedups.lazy_head import LazyHead, hooks_see_logits
from anychip.portable.wrapping import is_users

_READ = "the logits may be read, by metrics, hooks or a loss of your own"


def create(context: SpeedupContext, logits_at_once: int) -> Speedup | str:
    model = base_model(context.model)
    is_theirs = isinstance(model, PreTrainedModel) and type(model).forward.__module__.startswith("transformers.")
    if not isinstance(model, PreTrainedModel) or not is_theirs or model.get_output_embeddings() is None:
        return "the model is not one of transformers' language models"
    if hooks_see_logits(model) or has_hooks(context.model):
        return _READ
    is_masked, is_patched = type(model).__name__.endswith("ForMaskedLM"), _is_patched(model)
    if is_patched and not (is_masked or model.config.is_encoder_decoder):
        return PatchedHead(model, context)
    loss = vars(model).get("_loss_function")
    if is_patched or (loss and is_users(loss)) or not hasattr(model.get_output_embeddings(), "out_features"):
        return "the model has a head or a loss of its own kind"
    # A sharded head could not compute logits that are read after its forward pass, or by one rank alone.
    is_sharded = context.request.fully_shard or context.request.tensor_parallel_size > 1
    if not context.loss_only and (is_masked or is_sharded or not context.training):
        return _READ
    return MaskedHead(model, context) if is_masked else LazyHead(model, context, logits_at_once)


def _is_patched(model: PreTrainedModel) -> bool:
    """Whether the model was given another `forward`, apart from anychip's wrappers for sharding."""
    forward = vars(model).get("forward")
    while isinstance(forward, partial) and forward.func.__module__.startswith("anychip."):
        forward = forward.args[0]
    return forward is not None and forward is not model
