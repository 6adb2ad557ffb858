"""Finds the parts of a model that speed-ups replace, and tells whether anything else depends on them."""

from torch import nn
from transformers import PreTrainedModel

from anychip.portable.wrapping import is_users

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def pretrained_models(model: nn.Module) -> list[PreTrainedModel]:
    """Find the outermost transformers models in `model`, which may be a PEFT wrapper or the user's own module."""
    if isinstance(model, PreTrainedModel):
        return [model]
    return list(dict.fromkeys(found for child in model.children() for found in pretrained_models(child)))


def is_stock(module: nn.Module) -> bool:
    """Whether the module runs transformers' own `forward`, neither overridden nor patched."""
    return type(module).forward.__module__.startswith("transformers.") and "forward" not in vars(module)


def has_hooks(module: nn.Module) -> bool:
    """Whether the module has a hook of the user's."""
    state = vars(module)
    return any(is_users(hook) for kind in _HOOKS if state[kind] for hook in state[kind].values())
