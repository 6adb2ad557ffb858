"""Applies a tensor-parallel plan to a model, with torch's column-wise and row-wise styles."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from anychip.errors import SettingError
from anychip.portable.tensor_plans import LINEAR_STYLES, unwrap_adapter

# What attention modules use to reshape their projections, which must count this process's heads only.
_HEAD_ATTRIBUTES = ("num_attention_heads", "num_heads", "num_key_value_heads", "all_head_size", "split_size")


@dataclass(frozen=True)
class Rearrangement:
    """How a weight was changed so that plain slicing cuts it rightly. It is undone in everything saved."""

    transposed: bool
    #: For a fused projection, the number of processes: [q | k | v] becomes [q0 k0 v0 | q1 k1 v1 | ...].
    interleaved: int

    def apply(self, whole: torch.Tensor) -> torch.Tensor:
        return _swap_blocks(whole.t() if self.transposed else whole, 3, self.interleaved).contiguous()

    def undo(self, tensor: torch.Tensor) -> torch.Tensor:
        whole = _swap_blocks(tensor, self.interleaved, 3)
        return (whole.t() if self.transposed else whole).contiguous()


def _swap_blocks(tensor: torch.Tensor, outer: int, inner: int) -> torch.Tensor:
    if 1 in (outer, inner):
        return tensor
    return tensor.unflatten(0, (outer, inner, -1)).transpose(0, 1).flatten(0, 2)  # type: ignore[no-any-return]


def cut_layers(model: nn.Module, styles: dict[str, str], mesh: DeviceMesh) -> dict[str, Rearrangement]:
    """Cut the planned layers in place. Returns what was rearranged, by parameter name."""
    linear = {name: style for name, style in styles.items() if style in LINEAR_STYLES}
    layers = {path: style for name, style in linear.items() for path in _layers_to_cut(model, name, style)}
    rearranged = {}
    for path, style in layers.items():
        trainable = {name: p.requires_grad for name, p in model.get_submodule(path).named_parameters()}
        rearranged.update(_rearrange(model, path, mesh.size() if style == "colwise_qkv" else 1))
        layer = parallelize_module(model.get_submodule(path), mesh, _torch_style(style), src_data_rank=None)
        for name, parameter in layer.named_parameters():
            parameter.requires_grad_(trainable[name])

    for parent in {name.rpartition(".")[0] for name, style in linear.items() if style in ("colwise", "colwise_qkv")}:
        module = model.get_submodule(parent)
        for attribute in _HEAD_ATTRIBUTES:
            if isinstance(count := vars(module).get(attribute), int):
                setattr(module, attribute, count // mesh.size())
    return rearranged


def _layers_to_cut(model: nn.Module, name: str, style: str) -> list[str]:
    """A layer itself or, under LoRA, its base and the half of each adapter that touches the cut side."""
    module: Any = model.get_submodule(name)
    if unwrap_adapter(module) is module:
        return [name]
    if not hasattr(module, "lora_A") or any(getattr(module, "lora_variant", {}).values()):
        raise SettingError(
            f"Tensor parallel supports plain LoRA, and {name!r} has another kind of adapter. "
            "Use plain LoRA, or fully_shard=True."
        )
    half = "lora_B" if style.startswith("colwise") else "lora_A"
    return [f"{name}.base_layer", *(f"{name}.{half}.{adapter}" for adapter in getattr(module, half))]


def _rearrange(model: nn.Module, path: str, interleaved: int) -> dict[str, Rearrangement]:
    """Replace a transposed or fused layer by a plain `Linear`."""
    layer = model.get_submodule(path)
    transposed = not isinstance(layer, nn.Linear)
    if not transposed and interleaved == 1:
        return {}
    linear = nn.Linear(1, 1, bias=False, device="meta")
    changes = {}
    for name, parameter in layer.named_parameters():
        change = changes[f"{path}.{name}"] = Rearrangement(transposed and name == "weight", interleaved)
        setattr(linear, name, nn.Parameter(change.apply(parameter.detach())))
    linear.out_features, linear.in_features = linear.weight.shape
    model.set_submodule(path, linear)
    return changes


def _torch_style(style: str) -> ColwiseParallel | RowwiseParallel:
    if style.startswith("colwise"):
        return ColwiseParallel(output_layouts=Replicate() if style == "colwise_gather_output" else None)
    return RowwiseParallel(input_layouts=Replicate() if style == "rowwise_split_input" else None)
