"""Keeps bitsandbytes' 4-bit layers trainable, shards them, and refuses the quantised layers that FSDP2 cannot shard."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from anychip.errors import SettingError


def _is_4_bit(layer: nn.Module) -> bool:
    return hasattr(layer._parameters.get("weight"), "quant_state")


def _is_8_bit(layer: nn.Module) -> bool:
    return hasattr(layer._parameters.get("weight"), "SCB")


def keep_packing_of_weights(model: nn.Module) -> None:
    """Stop bitsandbytes from repacking 4-bit weights in an evaluation on the CPU, for a kernel that has no backward."""
    for layer in filter(_is_4_bit, model.modules()):
        vars(layer)["support_avx512bf16_for_cpu"] = False


@contextmanager
def keeping_quantisation(model: nn.Module) -> Iterator[None]:
    """A context in which FSDP2 may replace packed weights by plain shards. Each rank keeps all their scales."""
    for name, module in model.named_modules():
        _require_shardable(name, module)
    layers: list[Any] = [module for module in model.modules() if _is_4_bit(module)]
    for layer in layers:
        layer.quant_state = layer.weight.quant_state  # The layer gives this to a gathered weight.
    try:
        yield
    except RuntimeError as error:
        if not layers or "floating point" not in str(error):
            raise
        raise SettingError(
            "This torch's FSDP2 cannot shard 4-bit weights that are stored as integers. Upgrade torch, or load the "
            "model with bnb_4bit_quant_storage=torch.bfloat16."
        ) from error
    for layer in layers:
        layer.weight.quant_state = layer.quant_state  # The layer's state dict takes the scales from here.


def _require_shardable(name: str, layer: Any) -> None:
    if _is_8_bit(layer):
        raise SettingError(
            f"fully_shard cannot shard the 8-bit layer {name!r}, which keeps its own reference to its full weight. "
            "Load the model with load_in_4bit=True or unquantised, or use zero_1=True."
        )
    bias = layer._parameters.get("bias") if _is_4_bit(layer) else None
    if bias is not None and bias.requires_grad and bias.dtype != layer.compute_dtype:
        raise SettingError(
            f"fully_shard cannot train the bias of the 4-bit layer {name!r}, which casts it from {bias.dtype} in "
            "place. Freeze it, as bias='none' in a LoraConfig does, or make that type the bnb_4bit_compute_dtype."
        )
