"""Compiles a model for its training passes: as a whole or, where eager code runs between them, block by block."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from torch import nn

from anychip.attributes import replaced
from anychip.layout.placed_model import PlacedModel
from anychip.portable.blocks import own_blocks


class _WithoutHooks(nn.Module):
    """A block's computation, without the hooks that gather its weights and would break the graph."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block, self._forward = block, block.forward

    def forward(self, *args: object, **keywords: object) -> object:
        return self._forward(*args, **keywords)


class Compilation:
    def __init__(self, placed: PlacedModel) -> None:
        self._placed = placed
        self._blocks: dict[nn.Module, nn.Module] = {}

    def compile(self, module: nn.Module, options: Mapping[str, object] | None, *, by_block: bool = False) -> nn.Module:
        """Return what to call in place of `module`, inside `applied`. Without `options`, nothing is compiled.

        `by_block` is for speed-ups, whose Python differs from pass to pass and must stay out of the graphs.
        """
        if options is None:
            return module
        placed, mesh = self._placed, self._placed.mesh
        communicates = (mesh.fully_shard and mesh.shards_models) or mesh.pipeline.size * mesh.context.size > 1
        if not ((by_block or communicates) and (blocks := own_blocks(placed.model).values())):
            return placed.backend.compile(module, options)
        why = "each is gathered outside its graph" if communicates else "speed-ups stay outside their graphs"
        placed.plan.record("compiled blocks", len(blocks), f"{why}; the rest runs eagerly")
        self._blocks = {block: placed.backend.compile(_WithoutHooks(block), options) for block in blocks}
        return module

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The context of a forward pass and of its backward pass, which may recompute blocks."""
        with ExitStack() as undo:
            for block, compiled in self._blocks.items():
                undo.enter_context(replaced(block, forward=compiled))
            yield
