"""Putting a model in training mode takes three times as long as seeing that it already is."""

from contextlib import AbstractContextManager, nullcontext

from torch import nn

from anychip.attributes import replaced


def is_training(model: nn.Module) -> bool:
    return all(module.training for module in model.modules())


def sparing_a_change_of_mode(model: nn.Module) -> AbstractContextManager[None]:
    """The next `model.train()` is passed over if it would change nothing. Any later one is the model's own."""

    def once(mode: bool = True) -> nn.Module:
        del vars(model)["train"]
        return model if mode else model.train(False)

    return replaced(model, train=once) if "train" not in vars(model) and is_training(model) else nullcontext()
