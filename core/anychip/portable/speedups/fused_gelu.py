"""Computes GPT-2's activation with torch's fused kernel, in place of eight operations that each keep their result."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from torch.nn import functional
from transformers.activations import NewGELUActivation

from anychip.attributes import replaced
from anychip.contracts import Pass, Speedup, SpeedupContext

# A compiled block would be compiled again for each new function.
_GELU = partial(functional.gelu, approximate="tanh")


class FusedGelu(Speedup):
    def __init__(self, context: SpeedupContext) -> None:
        self.modules = [module for module in context.model.modules() if type(module) is NewGELUActivation]

    @contextmanager
    def for_pass(self, how: Pass) -> Iterator[None]:
        with ExitStack() as stack:
            for module in self.modules:
                stack.enter_context(replaced(module, forward=_GELU))
            yield


def create(context: SpeedupContext) -> Speedup | str:
    speedup = FusedGelu(context)
    return speedup if speedup.modules else "the model has no such activation"
