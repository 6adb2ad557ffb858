"""Finds what may be assumed of an optimizer that is not one of torch's: how it saves, and whether it can be sharded."""

import copy
import inspect
import logging
from collections import defaultdict
from numbers import Number

import torch
from torch import nn
from torch.optim import LBFGS, Optimizer

from anychip.batching.tensors import leaves, same_values, to_host
from anychip.errors import describe
from anychip.randomness import restoring_rng

logger = logging.getLogger(__name__)

#: Their optimizers update each weight from its own gradient and state, and only in `step`.
_KNOWN_PACKAGES = ("torch.optim.", "transformers.", "bitsandbytes.", "torchao.")
_PROBED_STEPS, _PROBED_WIDTH = 3, 4


def optimized_weights(optimizer: Optimizer | None) -> list[torch.Tensor]:
    return [weight for group in getattr(optimizer, "param_groups", ()) for weight in group["params"]]


def has_usual_state(optimizer: Optimizer) -> bool:
    """Whether its state dict is torch's, which says what belongs to which weight. Single values may be beside it."""
    try:
        others = dict(optimizer.state_dict())
        state, groups = others.pop("state"), others.pop("param_groups")
        indices = [index for group in groups for index in group["params"]]
    except Exception:
        logger.debug("The optimizer's state dict is not torch's", exc_info=True)
        return False
    return (
        len(indices) == sum(len(group["params"]) for group in optimizer.param_groups)
        and set(state) <= set(indices)
        and all(map(_is_single_value, others.values()))
    )


def why_no_master_weights(optimizer: Optimizer) -> str | None:
    """Why other tensors cannot take the weights' place for the time of a step, or `None` if they can."""
    if not has_usual_state(optimizer):
        return "its state_dict does not say which state belongs to which weight"
    if isinstance(optimizer, LBFGS):
        return "it keeps one state for all weights"
    own_actions = (name for name in dir(type(optimizer)) if _is_own_action(optimizer, name))
    if not _is_known(optimizer) and (method := next(own_actions, None)):
        return f"its {method}() may change weights outside step()"
    return None


def why_not_zero_1(optimizer: Optimizer) -> str | None:
    """Why a rank cannot be left to update only some of the weights, or `None` if it can."""
    if (reason := why_no_master_weights(optimizer)) is not None or _is_known(optimizer):
        return reason
    if any(isinstance(each, nn.Module) for each in leaves(vars(optimizer))):
        return "it holds a model, so its step cannot be probed on small weights"
    try:
        is_same = all(same_values(_probe(optimizer, half, True), _probe(optimizer, half, False)) for half in (0, 1))
    except Exception as error:
        return f"its step could not be probed on small weights ({describe(error)})"
    return None if is_same else "its update of a weight depends on other weights"


def why_not_in_buckets(optimizer: Optimizer) -> str | None:
    """Why `step` cannot be called for some weights at a time while their state is moved, or `None` if it can."""
    if not type(optimizer).__module__.startswith(("torch.optim.", "transformers.")):
        return f"{type(optimizer).__name__} is not one of torch's or transformers' optimizers"
    return why_no_master_weights(optimizer)


def _is_known(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith(_KNOWN_PACKAGES)


def _is_own_action(optimizer: Optimizer, name: str) -> bool:
    """Whether this is a public method that torch's optimizers lack, and that is not handed what it works on."""
    method = inspect.getattr_static(optimizer, name)
    if name.startswith("_") or hasattr(Optimizer, name) or not inspect.isfunction(method):
        return False
    _, *parameters = inspect.signature(method).parameters.values()
    return all(each.default is not each.empty for each in parameters)


def _probe(optimizer: Optimizer, half: int, others_have_gradients: bool) -> object:
    """Step a copy of the optimizer on small weights. Returns every second weight, and what all weights share."""
    generator = torch.Generator().manual_seed(0)

    def drawn(like: torch.Tensor) -> torch.Tensor:
        return torch.randn([min(size, _PROBED_WIDTH) for size in like.shape], generator=generator).to(like)

    small = {id(each): nn.Parameter(drawn(each)) for group in optimizer.param_groups for each in group["params"]}
    # A scheduler has set a `step` that calls the original, and hooks are the user's.
    attributes = {
        name: type(value)() if name.endswith("_hooks") else value
        for name, value in vars(optimizer).items()
        if name != "step" and not name.startswith("_anychip")
    }
    duplicate = object.__new__(type(optimizer))
    vars(duplicate).update(copy.deepcopy(attributes, {**small, id(optimizer.state): defaultdict(dict)}))
    for group in duplicate.param_groups:
        if "initial_lr" in group:  # A warm-up starts at 0.
            group["lr"] = group["initial_lr"]
    with restoring_rng():
        for _ in range(_PROBED_STEPS):
            for index, weight in enumerate(small.values()):
                gradient = drawn(weight)
                weight.grad = gradient if others_have_gradients or index % 2 == half else None
            duplicate.step()
    # An estimate from all weights, such as Prodigy's step size, may take many steps to show in them.
    shared = filter(_is_single_value, leaves({**vars(duplicate), "state": None}))
    return to_host([*list(small.values())[half::2], *shared])


def _is_single_value(value: object) -> bool:
    is_scalar = isinstance(value, torch.Tensor) and not value.ndim and not isinstance(value, nn.Parameter)
    return is_scalar or isinstance(value, Number | str | None)
