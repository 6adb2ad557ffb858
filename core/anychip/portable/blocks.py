"""Finds the blocks in which a model is sharded, loaded and saved."""

from collections import Counter
from collections.abc import Collection, Iterator

from torch import nn

#: While a model is being sharded, this attribute names any code of the user's that may read its weights or gradients.
WEIGHT_READER = "_anychip_weight_reader"


def base_model(model: nn.Module) -> nn.Module:
    """The model inside any PEFT wrapper."""
    return getattr(model, "get_base_model", lambda: model)()


def lora_variants(layer: nn.Module) -> set[str]:
    """The names of a PEFT layer's adapters that are not plain LoRA, such as DoRA."""
    # Before PEFT 0.16 there is no `lora_variant`, and DoRA is the only one.
    marks = getattr(layer, "lora_variant", getattr(layer, "use_dora", {}))
    return {name for name, mark in marks.items() if mark}


def has_layer_drop(model: nn.Module) -> bool:
    """Whether the model skips blocks at random in training."""
    return any(getattr(module, "layerdrop", 0) for module in model.modules())


def untied_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The blocks by their paths. One with a tied weight counts as part of the rest, which keeps the weight tied."""
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    return {path: block for path, block in _blocks(model, "") if all(uses[each] == 1 for each in block.parameters())}


def own_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The untied blocks, without those that another stage of a pipeline holds."""
    return {path: block for path, block in untied_blocks(model).items() if not is_of_another_stage(block)}


def is_of_another_stage(block: nn.Module) -> bool:
    """A pipeline leaves such a block's weights empty, but for any scalars."""
    sizes = [weight.numel() for weight in block.parameters() if not nn.parameter.is_lazy(weight) and weight.ndim]
    return bool(sizes) and not any(sizes)


def names_by_block(model: nn.Module, names: Collection[str]) -> list[list[str]]:
    """Group the names of a model's tensors: first those outside the untied blocks, and then each block's."""
    blocks = [[name for name in names if name.startswith(f"{path}.")] for path in untied_blocks(model)]
    in_blocks = {name for block in blocks for name in block}
    return [[name for name in names if name not in in_blocks], *blocks]


def _blocks(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """Yield the members of the outermost lists of modules, which in a transformer are its layers."""
    for name, child in module.named_children():
        is_block = isinstance(module, nn.ModuleList | nn.Sequential) and not isinstance(child, nn.ModuleList)
        if is_block and next(child.parameters(), None) is not None:
            yield prefix + name, child
        else:
            yield from _blocks(child, f"{prefix}{name}.")
