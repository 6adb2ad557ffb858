"""Compiles a model for its training passes: as a whole or, where eager code runs between them, block by block."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial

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


class _Caller(nn.Module):
    """Lets a backend, which compiles modules, compile a function that is known only when it is called."""

    def forward(self, function: Callable[..., object], *args: object, **keywords: object) -> object:
        return function(*args, **keywords)


class Compilation:
    def __init__(self, placed: PlacedModel) -> None:
        self._placed = placed
        self._blocks: dict[nn.Module, nn.Module] = {}
        self._caller: nn.Module | None = None

    def compile(self, module: nn.Module, options: Mapping[str, object] | None, *, sped_up: bool = False) -> nn.Module:
        """Return what to call in place of `module`, inside `applied`. Without `options`, nothing is compiled.

        If the passes are `sped_up`, the speed-ups' Python must stay out of the graphs, and every pass has new shapes.
        """
        if options is None:
            return module
        placed, mesh = self._placed, self._placed.mesh
        communicates = (mesh.fully_shard and mesh.shards_models) or mesh.pipeline.size * mesh.context.size > 1
        if not ((sped_up or communicates) and (blocks := own_blocks(placed.model).values())):
            return placed.backend.compile(module, options)
        why = "each is gathered outside its graph" if communicates else "speed-ups stay outside their graphs"
        placed.plan.record("compiled blocks", len(blocks), f"{why}; the rest runs eagerly")
        if sped_up:
            options = {"dynamic": True, **options}
            self._caller = placed.backend.compile(_Caller(), options)
        self._blocks = {block: placed.backend.compile(_WithoutHooks(block), options) for block in blocks}
        return module

    def applied(self) -> AbstractContextManager[None]:
        """The context of a forward pass and of its backward pass, which may recompute blocks."""
        return self._with_compiled_blocks() if self._blocks else nullcontext()

    @contextmanager
    def _with_compiled_blocks(self) -> Iterator[None]:
        with ExitStack() as undo:
            for block, compiled in self._blocks.items():
                # A break in the graph, as at packed attention, leaves all of a traced checkpoint uncompiled.
                if self._caller is not None and _checkpoints_inside_forward(block):
                    checkpoint = partial(
                        _checkpoint_compiled, vars(block)["_gradient_checkpointing_func"], self._caller
                    )
                    undo.enter_context(replaced(block, _gradient_checkpointing_func=checkpoint))
                else:
                    undo.enter_context(replaced(block, forward=compiled))
            yield


def _checkpoints_inside_forward(block: nn.Module) -> bool:
    """Earlier releases of transformers do that in `__call__`, which is outside the graph anyway."""
    return bool(vars(block).get("gradient_checkpointing")) and type(block).__call__ is nn.Module.__call__


def _checkpoint_compiled(
    checkpoint: Callable[..., object], caller: nn.Module, function: "partial[object]", *args: object
) -> object:
    return checkpoint(partial(caller, function.func, *function.args, **function.keywords), *args)
