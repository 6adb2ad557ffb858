"""Finds the blocks in which a model is sharded, loaded and saved."""

from collections import Counter
from collections.abc import Iterator

from torch import nn


def untied_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The blocks by their paths. One with a tied weight counts as part of the rest, which keeps the weight tied."""
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    return {path: block for path, block in _blocks(model, "") if all(uses[each] == 1 for each in block.parameters())}


def _blocks(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """Yield the members of the outermost lists of modules, which in a transformer are its layers."""
    for name, child in module.named_children():
        is_block = isinstance(module, nn.ModuleList | nn.Sequential) and not isinstance(child, nn.ModuleList)
        if is_block and next(child.parameters(), None) is not None:
            yield prefix + name, child
        else:
            yield from _blocks(child, f"{prefix}{name}.")
