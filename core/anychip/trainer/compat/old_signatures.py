"""Lets a subclass keep the signatures that its methods had when it was written."""

import inspect
from collections.abc import Callable
from functools import wraps

from anychip.trainer.compat.base_trainer import BaseTrainer

Method = Callable[..., object]

#: The last parameter that each of these has gained, and its place.
GROWN_SIGNATURES = {
    "_get_train_sampler": (1, "train_dataset"),
    "compute_loss": (4, "num_items_in_batch"),
    "create_scheduler": (2, "optimizer"),
    "log": (2, "start_time"),
    "prediction_step": (4, "ignore_keys"),
    "save_model": (2, "_internal_call"),
    "training_step": (3, "num_items_in_batch"),
}


def accept_newer_arguments(cls: type) -> None:
    """Wraps each override that lacks a parameter which transformers has added since, and leaves that one out."""
    for name, (place, parameter) in GROWN_SIGNATURES.items():
        method = inspect.getattr_static(cls, name, None)
        if not inspect.isfunction(method) or _takes(method, place, parameter):
            continue
        wrapper = _without(method, place, parameter)
        setattr(cls, name, _with_dividing_backward(wrapper) if name == "training_step" else wrapper)


def _takes(method: Method, place: int, parameter: str) -> bool:
    signature = inspect.signature(method, follow_wrapped=False)
    kinds = [each.kind for each in signature.parameters.values()]
    by_place = inspect.Parameter.VAR_POSITIONAL in kinds or kinds.count(inspect.Parameter.POSITIONAL_OR_KEYWORD) > place
    return by_place or parameter in signature.parameters


def _without(method: Method, place: int, parameter: str) -> Method:
    takes_any = any(each.kind is each.VAR_KEYWORD for each in inspect.signature(method).parameters.values())

    @wraps(method)
    def call(*values: object, **keywords: object) -> object:
        if not takes_any:
            keywords.pop(parameter, None)
        return method(*values[:place], **keywords)

    return call


def _with_dividing_backward(step: Method) -> Method:
    """While `training_step` had this signature, `accelerator.backward` divided the loss by the accumulation."""

    @wraps(step)
    def call(trainer: BaseTrainer, *values: object, **keywords: object) -> object:
        with trainer.accelerator.dividing_by(trainer.current_gradient_accumulation_steps):
            return step(trainer, *values, **keywords)

    return call
