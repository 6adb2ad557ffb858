"""Full sharding on FSDP2: each block's weights are gathered just for its own computation."""

from collections import Counter
from collections.abc import Iterator

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method


def shard_blocks(model: nn.Module, mesh: DeviceMesh) -> int:
    """Shard the model in place. Returns the number of blocks, beside what is left in the root."""
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    # A weight that is shared with the outside stays with the root, which keeps it one weight.
    blocks = [block for block in _blocks(model) if all(uses[weight] == 1 for weight in block.parameters())]
    for module in (*blocks, model):
        original = type(module)
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
        # transformers goes by class names, to shift labels and to write `architectures`.
        type(module).__name__ = original.__name__
    if hasattr(model, "generate"):
        register_fsdp_forward_method(model, "generate")
    return len(blocks)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists of modules, which in a transformer are its layers."""
    for child in module.children():
        is_block = isinstance(module, nn.ModuleList | nn.Sequential) and not isinstance(child, nn.ModuleList)
        if is_block and next(child.parameters(), None) is not None:
            yield child
        else:
            yield from _blocks(child)


def reshard(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
