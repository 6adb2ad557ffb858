"""Finds the parts of a model that speed-ups replace, and tells whether anything else depends on them."""

from torch import nn
from transformers import PreTrainedModel

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# anychip's hooks serve autocast and data parallel. transformers' remain, idle, once hidden states were asked for.
_HARMLESS_HOOKS = ("anychip.", "transformers.utils.output_capturing")


def pretrained_models(model: nn.Module) -> list[PreTrainedModel]:
    """Find the outermost transformers models in `model`, which may be a PEFT wrapper or the user's own module."""
    if isinstance(model, PreTrainedModel):
        return [model]
    return list(dict.fromkeys(found for child in model.children() for found in pretrained_models(child)))


def is_stock(module: nn.Module) -> bool:
    """Whether the module runs transformers' own `forward`, neither overridden nor patched."""
    return type(module).forward.__module__.startswith("transformers.") and "forward" not in vars(module)


def has_hooks(module: nn.Module) -> bool:
    hooks = (getattr(hook, "func", hook) for kind in _HOOKS for hook in vars(module)[kind].values())
    return not all(str(getattr(hook, "__module__", "")).startswith(_HARMLESS_HOOKS) for hook in hooks)
