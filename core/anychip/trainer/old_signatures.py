"""Lets a subclass keep the signatures that its methods had when it was written."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

from anychip.trainer.upstream import GROWN_SIGNATURES


def accept_newer_arguments(cls: type) -> None:
    """Wraps each override that lacks a parameter which transformers has added since, and leaves that one out."""
    for name, (place, parameter) in GROWN_SIGNATURES.items():
        method = inspect.getattr_static(cls, name, None)
        if not inspect.isfunction(method) or _takes(method, place, parameter):
            continue
        wrapper = _without(method, place, parameter)
        setattr(cls, name, _with_dividing_backward(wrapper) if name == "training_step" else wrapper)


def _takes(method: Callable[..., Any], place: int, parameter: str) -> bool:
    signature = inspect.signature(method, follow_wrapped=False)
    kinds = [each.kind for each in signature.parameters.values()]
    by_place = inspect.Parameter.VAR_POSITIONAL in kinds or kinds.count(inspect.Parameter.POSITIONAL_OR_KEYWORD) > place
    return by_place or parameter in signature.parameters


def _without(method: Callable[..., Any], place: int, parameter: str) -> Callable[..., Any]:
    takes_any = any(each.kind is each.VAR_KEYWORD for each in inspect.signature(method).parameters.values())

    @wraps(method)
    def call(*values: Any, **keywords: Any) -> Any:
        if not takes_any:
            keywords.pop(parameter, None)
        return method(*values[:place], **keywords)

    return call


def _with_dividing_backward(step: Callable[..., Any]) -> Callable[..., Any]:
    """While `training_step` had this signature, `accelerator.backward` divided the loss by the accumulation."""

    @wraps(step)
    def call(trainer: Any, *values: Any, **keywords: Any) -> Any:
        with trainer.accelerator.dividing_by(trainer.current_gradient_accumulation_steps):
            return step(trainer, *values, **keywords)

    return call
