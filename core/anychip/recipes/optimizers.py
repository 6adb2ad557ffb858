"""Builds the optimizers and the schedule that transformers has no names for."""

import ast
import inspect
import math
import pkgutil

import torch
from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainingArguments
from transformers.optimization import Adafactor

from anychip.errors import SettingError, describe, suggestion

CYCLICAL = "cyclical"
OPTIMIZERS: dict[str, type[torch.optim.Optimizer]] = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "adafactor": Adafactor,
    "sgd": torch.optim.SGD,
    "rmsprop": torch.optim.RMSprop,
    "adagrad": torch.optim.Adagrad,
}
_OTHER_NAMES = {"adamw_torch": "adamw", "adamw_torch_fused": "adamw"}


def optimizer_for(name: str, args: TrainingArguments) -> tuple[type[torch.optim.Optimizer], dict[str, object]] | None:
    """Return the optimizer's class and keywords, or `None` to leave both to transformers."""
    is_path = "." in name or ":" in name
    # transformers would pass over the `optim_args` of its plain optimizers.
    if not is_path and name != "adam" and not (args.optim_args and _OTHER_NAMES.get(name, name) in OPTIMIZERS):
        return None
    cls = _imported(name) if is_path else OPTIMIZERS[_OTHER_NAMES.get(name, name)]
    accepted = inspect.signature(cls).parameters
    keywords: dict[str, object] = {"lr": args.learning_rate}
    if issubclass(cls, Adafactor):
        keywords.update(scale_parameter=False, relative_step=False)
    elif cls.__module__.startswith("torch.") and {"betas", "eps"} <= accepted.keys():
        keywords.update(betas=(args.adam_beta1, args.adam_beta2), eps=args.adam_epsilon)
    own = _keywords(args.optim_args or "")
    if "weight_decay" in own:
        raise SettingError("--optim-args has weight_decay, which each group of weights overrides. Use --weight-decay.")
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values()):
        for key in own.keys() - accepted.keys():
            raise SettingError(f"--optim-args has {key!r}, which {cls.__name__} lacks.{suggestion(key, accepted)}")
    return cls, {**keywords, **own}


def _imported(path: str) -> type[torch.optim.Optimizer]:
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise SettingError(
            f"Cannot import the optimizer {path} ({describe(error)}). Install its package, or set PYTHONPATH."
        ) from error
    if not (isinstance(found, type) and issubclass(found, torch.optim.Optimizer)):
        raise SettingError(f"{path} is not a torch.optim.Optimizer. Give the import path of such a class.")
    return found


def _keywords(text: str) -> dict[str, object]:
    def value(node: ast.expr) -> object:
        if isinstance(node, ast.Name):
            return {"true": True, "false": False, "null": None}.get(node.id, node.id)
        return ast.literal_eval(node)

    try:
        call = ast.parse(f"f({text})", mode="eval").body
        if not isinstance(call, ast.Call) or call.args:
            raise ValueError(text)
        return {str(keyword.arg): value(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError):
        raise SettingError(f'--optim-args is {text!r}. Give it as "momentum=0.9, nesterov=true".') from None


def cyclical_schedule(
    optimizer: torch.optim.Optimizer, steps: int, warmup: int, options: dict[str, object]
) -> LambdaLR:
    """Build a schedule of triangles after the warm-up: from the learning rate down to `min_lr_rate` of it, and back."""
    defaults = {"cycle_steps": max(2, math.ceil((steps - warmup) / 3.5)), "min_lr_rate": 0.1}
    cycle, floor, *unknown = {**defaults, **options}.values()
    if unknown or not (isinstance(cycle, int) and cycle >= 2 and isinstance(floor, int | float) and 0 <= floor <= 1):
        raise SettingError(
            f"--lr-scheduler-kwargs is {options}. The cyclical schedule takes cycle_steps, 2 or more, and "
            "min_lr_rate, from 0 to 1."
        )

    def factor(step: int) -> float:
        if step < warmup:
            return step / warmup
        return float(floor + (1 - floor) * abs(1 - 2 * ((step - warmup) % cycle) / cycle))

    return LambdaLR(optimizer, factor)
