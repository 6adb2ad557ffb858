"""Loads a model's linear layers in 4 or 8 bits through bitsandbytes, or counts them so where no weight is read."""

from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from transformers import BitsAndBytesConfig, PretrainedConfig, PreTrainedModel

from anychip.errors import SettingError
from anychip.recipes.remedies import INSTALL_BITSANDBYTES

#: With double quantisation, so many 4-bit weights share a scale of one byte.
_BLOCK = 64


def require_bitsandbytes(bits: int) -> None:
    if find_spec("bitsandbytes") is None:
        raise SettingError(f"--load-in-{bits}bit needs bitsandbytes. {INSTALL_BITSANDBYTES}")


def is_stored_quantised(config: PretrainedConfig) -> bool:
    return bool(getattr(config, "quantization_config", None))


def linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    """GPT-2's linear layers are called Conv1D."""
    modules = model.named_modules()
    return {name: each for name, each in modules if isinstance(each, nn.Linear) or type(each).__name__ == "Conv1D"}


def _quantisable(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The linear layers in the model's lists of blocks. Heads and poolers may have to be trained in full."""
    lists = [each for each in model.base_model.modules() if isinstance(each, nn.ModuleList)]
    inside = {layer for each in lists for layer in each.modules()}
    return {name: layer for name, layer in linear_layers(model).items() if layer in inside}


def bitsandbytes_config(
    empty: PreTrainedModel, bits: int, compute_dtype: torch.dtype, *, is_sharded: bool
) -> BitsAndBytesConfig:
    """Return QLoRA's usual settings for a model, which `empty` is a copy of without weights."""
    skipped = sorted(linear_layers(empty).keys() - _quantisable(empty).keys())
    if bits == 8:
        return BitsAndBytesConfig(load_in_8bit=True, llm_int8_skip_modules=skipped)
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=compute_dtype,
        # Older releases of FSDP2 shard only floating-point tensors.
        bnb_4bit_quant_storage=empty.dtype if is_sharded else torch.uint8,
        llm_int8_skip_modules=skipped,
    )


def layers_to_pack(empty: PreTrainedModel, bits: int | None) -> list[nn.Module]:
    return list(_quantisable(empty).values()) if bits else []


def pack_empty_layers(layers: list[Any], bits: int | None) -> None:
    """Give layers on the meta device the sizes and the attributes by which the planner knows quantised ones."""

    def empty(size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device="meta")

    for layer in layers:
        if not isinstance(layer, nn.Linear):
            layer.in_features, layer.out_features = layer.weight.shape
        count = layer.weight.numel()
        layer.weight = nn.Parameter(empty(count // 2 if bits == 4 else count), requires_grad=False)
        if bits == 4:
            layer.weight.quant_state = SimpleNamespace(absmax=empty(count // _BLOCK))
        else:
            layer.weight.SCB = empty(4 * layer.out_features)


def count_weights(model: nn.Module) -> int:
    """Count a 4-bit layer by its matrix, and not by the elements that it is packed into."""
    packed: list[Any] = [layer for layer in model.modules() if hasattr(layer._parameters.get("weight"), "quant_state")]
    hidden = sum(layer.in_features * layer.out_features - layer.weight.numel() for layer in packed)
    return int(sum(weight.numel() for weight in model.parameters()) + hidden)
