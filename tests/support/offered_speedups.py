"""Speed-ups that tests offer through a plugin, to see what the engine makes of them."""

from contextlib import contextmanager

import anychip
from anychip.contracts import Speedup, SpeedupOffer


class OnEachMlp(Speedup):
    """Passes the output of each block's MLP through `change`."""

    def __init__(self, model, change):
        self._layers, self._change = [each for name, each in model.named_modules() if name.endswith(".mlp")], change

    @contextmanager
    def for_pass(self, how):
        hooks = [layer.register_forward_hook(lambda _, __, output: self._change(output)) for layer in self._layers]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()


def offer(changes, **fields):
    """Offer an `OnEachMlp` under each name."""

    def one(name, change):
        return SpeedupOffer(name=name, reason="a test", create=lambda given: OnEachMlp(given.model, change), **fields)

    class Plugin:
        @anychip.hookimpl
        def anychip_speedups(self, backend):
            return [one(name, change) for name, change in changes.items()]

    anychip.register(Plugin(), name="-".join(changes))


def slightly_wrong(output):
    """An error that bf16 cannot even represent."""
    return output * 1.001
