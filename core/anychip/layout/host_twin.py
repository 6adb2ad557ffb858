"""A copy of a model on the host, for probes that must neither compile on the device nor keep reading it."""

import copy
from weakref import WeakKeyDictionary

import torch
from torch import nn

from anychip.contracts import Capabilities

_WEIGHTS: WeakKeyDictionary[nn.Module, dict[str, torch.Tensor]] = WeakKeyDictionary()


def keep_host_weights(model: nn.Module) -> None:
    """Hold on to the weights of a model that is about to leave the host, so that a twin need not read them back."""
    made = {name: weight for name, weight in model.named_parameters() if not nn.parameter.is_lazy(weight)}
    on_host = {name: weight.detach() for name, weight in made.items() if weight.is_cpu}
    _WEIGHTS.setdefault(model, {}).update(on_host)


def is_probed_on_the_host(capabilities: Capabilities) -> bool:
    """A device that compiles each shape would spend minutes on a probe."""
    return capabilities.static_shapes or capabilities.lazy


def host_twin(model: nn.Module) -> nn.Module:
    """Copy the model, but with the weights that it had when it left the host, or was first read.

    A probe asks how a loss treats its batch, which does not depend on how far the weights have trained.
    """
    kept = _WEIGHTS.setdefault(model, {})
    on_host = {id(buffer): buffer.cpu().clone() for buffer in model.buffers()}
    for name, weight in model.named_parameters():
        # Zeros, as in a new adapter or head, would hide from a probe all that comes before them.
        if name not in kept or kept[name].shape != weight.shape or not kept[name].any():
            kept[name] = weight.detach().cpu()
        on_host[id(weight)] = nn.Parameter(kept[name].to(weight.dtype), weight.requires_grad)
    return copy.deepcopy(model, on_host)
