"""The training and evaluation modes of a model, and of an optimizer that has them, as schedule-free ones do."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from torch import nn

from anychip.attributes import replaced


def set_optimizer_mode(optimizer: object, *, training: bool) -> bool:
    """Returns whether the optimizer has modes. If so, it has changed the weights to those that the mode uses."""
    if callable(switch := getattr(optimizer, "train" if training else "eval", None)):
        switch()
    return callable(switch)


@contextmanager
def with_evaluated_weights(model: nn.Module, optimizer: object) -> Iterator[None]:
    """Hold the weights that an evaluation would score, which are the ones to save."""
    if not set_optimizer_mode(optimizer, training=False) or not model.training:
        yield
        return
    try:
        with replaced(model, training=False):  # So a nested call leaves the mode alone.
            yield
    finally:
        set_optimizer_mode(optimizer, training=True)


def is_training(model: nn.Module) -> bool:
    """Whether all modules are in training mode. `modules()` would take several times as long, since it names them."""
    modules: list[nn.Module | None] = [model]
    for module in modules:  # The list grows by each module's children.
        if module is not None:
            if not module.training:
                return False
            modules += module._modules.values()
    return True


def sparing_a_change_of_mode(model: nn.Module) -> AbstractContextManager[None]:
    """The next `model.train()` is passed over if it would change nothing. Any later one is the model's own.

    Putting a model in training mode takes many times as long as seeing that it already is.
    """

    def once(mode: bool = True) -> nn.Module:
        del vars(model)["train"]
        return model if mode else model.train(False)

    return replaced(model, train=once) if "train" not in vars(model) and is_training(model) else nullcontext()
