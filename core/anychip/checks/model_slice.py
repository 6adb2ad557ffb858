"""Runs a model with most of its blocks left out, so that the cost of a check does not grow with its depth."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

from torch import nn

from anychip.attributes import replaced
from anychip.portable.blocks import is_of_another_stage, untied_blocks

#: Blocks of a kind that has less of the weights all stay. Leaving them out gains little, and they may downsample.
_SMALLEST_SHARE = 0.05


@dataclass(frozen=True)
class ModelSlice:
    """All of a model but some blocks. It goes by paths, so it fits a sharded model and an unsharded copy alike."""

    left_out: frozenset[str] = frozenset()
    #: How many blocks the full model has.
    blocks: int = 0

    @classmethod
    def of(cls, model: nn.Module, depth: int) -> "ModelSlice":
        """Keep the first `depth` blocks of each kind, and all that is outside the blocks."""
        return cls._without(model, slice(depth, None))

    @classmethod
    def ends_of(cls, model: nn.Module) -> "ModelSlice":
        """Keep the first and the last block of each kind, for checking what may treat those in a way of their own."""
        return cls._without(model, slice(1, -1))

    @classmethod
    def _without(cls, model: nn.Module, of_each_kind: slice) -> "ModelSlice":
        blocks, least = untied_blocks(model), _SMALLEST_SHARE * weight_count(model)
        large = [paths for paths in _kinds(blocks) if len(paths) * weight_count(blocks[paths[0]]) >= least]
        return cls(frozenset(path for paths in large for path in paths[of_each_kind]), len(blocks))

    def __str__(self) -> str:
        return f"a slice of the model with {self.blocks - len(self.left_out)} of its {self.blocks} blocks"

    def modules(self, model: nn.Module) -> list[nn.Module]:
        prefixes = tuple(f"{path}." for path in self.left_out)
        return [module for path, module in model.named_modules() if not f"{path}.".startswith(prefixes)]

    def named_parameters(self, model: nn.Module) -> dict[str, nn.Parameter]:
        prefixes = tuple(f"{path}." for path in self.left_out)
        return {name: weight for name, weight in model.named_parameters() if not name.startswith(prefixes)}

    @contextmanager
    def applied(self, model: nn.Module) -> Iterator[None]:
        """The context of one pass, in which a block that is left out repeats the latest output of its list.

        Such a block stays in the list, which the model may index and FSDP2 must see whole.
        """
        latest: dict[str, object] = {}

        def note(owner: str, module: nn.Module, inputs: object, output: object) -> None:
            latest[owner] = output

        def repeat(owner: str, /, *args: object, **keywords: object) -> object:
            return latest[owner]

        with ExitStack() as stack:
            for owner in {path.rpartition(".")[0] for path in self.left_out}:
                for name, member in model.get_submodule(owner).named_children():
                    if f"{owner}.{name}".lstrip(".") in self.left_out and not is_of_another_stage(member):
                        calls = {"forward": partial(repeat, owner), "_compiled_call_impl": partial(_call, member)}
                        stack.enter_context(replaced(member, **calls, gradient_checkpointing=False))
                    else:
                        stack.enter_context(member.register_forward_hook(partial(note, owner)))
            yield


FULL_MODEL = ModelSlice()


def _call(block: nn.Module, /, *args: object, **keywords: object) -> object:
    """Call a block without the hooks that would gather it, but with those by which transformers records outputs.

    A model may pick one of the recorded hidden states by its number, as LLaVA does.
    """
    output = block.forward(*args, **keywords)
    for hook in block._forward_hooks.values():
        if getattr(hook, "__module__", "").startswith("transformers.utils."):
            hook(block, args, output)
    return output


def weight_count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters() if not nn.parameter.is_lazy(weight))


def _kinds(blocks: dict[str, nn.Module]) -> list[list[str]]:
    """Group the paths of the blocks that are in one list, and are built and set up alike."""
    alike: dict[Hashable, list[str]] = defaultdict(list)
    for path, block in blocks.items():
        weights = tuple((weight.shape, weight.dtype, weight.requires_grad) for weight in block.parameters())
        modules = tuple((name, type(module).__name__) for name, module in block.named_modules())
        alike[path.rpartition(".")[0], weights, modules].append(path)
    kinds: dict[Hashable, list[str]] = defaultdict(list)
    for structure, paths in alike.items():
        settings = {path: _settings(blocks[path]) for path in paths}
        # One that no two blocks share, such as an index or a rate of stochastic depth, only tells a block's place.
        places = {key for key in settings[paths[0]] if len({each.get(key) for each in settings.values()}) == len(paths)}
        for path, own in settings.items():
            kinds[structure, frozenset(item for item in own.items() if item[0] not in places)].append(path)
    return list(kinds.values())


def _settings(block: nn.Module) -> dict[tuple[str, str], str]:
    """The plain attributes of a block's modules, such as a sliding window or a stride."""

    def is_plain(value: object) -> bool:
        return all(map(is_plain, value)) if isinstance(value, tuple) else isinstance(value, int | float | str | None)

    return {
        (path, name): repr(value)
        for path, module in block.named_modules()
        for name, value in vars(module).items()
        if is_plain(value)
    }
