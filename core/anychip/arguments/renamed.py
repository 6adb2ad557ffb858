"""Keywords that transformers has removed, translated into those that the installed release has."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import transformers

from anychip.errors import SettingError

#: Where an arguments object remembers each old keyword's value when it was translated, and what became of it.
RECORD = "_anychip_translations"

_UPSTREAM = {field.name: field for field in dataclasses.fields(transformers.TrainingArguments)}
# From 5.0 a fraction in warmup_steps is a ratio.
_STEPS_MAY_BE_RATIO = int(transformers.__version__.split(".")[0]) >= 5


@dataclass(frozen=True)
class Removed:
    type: type
    #: The fields that the value sets, or a sentence on why none is needed.
    meaning: Callable[[Any], Mapping[str, Any] | str]


def _default(name: str) -> Any:
    field = _UPSTREAM[name]
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def _becomes(successor: str, kind: type) -> Removed:
    return Removed(kind, lambda value: {successor: value})


def _switches(successor: str, setting: object) -> Removed:
    return Removed(bool, lambda on: {successor: setting if on else _default(successor)})


def _unneeded(kind: type, why: str) -> Removed:
    return Removed(kind, lambda _: why)


def _warmup(ratio: float) -> Mapping[str, Any]:
    if not 0 <= ratio <= 1:
        raise SettingError(f"warmup_ratio is {ratio}. Give a share of the run between 0 and 1.")
    # warmup_steps=1.0 would be a single step.
    return {"warmup_steps": min(ratio, math.nextafter(1, 0))}


_AUTOCAST = "not needed: the backend supplies mixed precision"
_EVER_REMOVED = {
    "evaluation_strategy": _becomes("eval_strategy", str),
    "warmup_ratio": Removed(float, _warmup),
    "per_gpu_train_batch_size": _becomes("per_device_train_batch_size", int),
    "per_gpu_eval_batch_size": _becomes("per_device_eval_batch_size", int),
    "push_to_hub_token": _becomes("hub_token", str),
    "push_to_hub_model_id": _becomes("hub_model_id", str),
    "torchdynamo": _becomes("torch_compile_backend", str),
    "group_by_length": _switches("train_sampling_strategy", "group_by_length"),
    "adafactor": _switches("optim", "adafactor"),
    "include_inputs_for_metrics": _switches("include_for_metrics", ["inputs"]),
    "include_tokens_per_second": _switches("include_num_input_tokens_seen", "all"),
    "half_precision_backend": _unneeded(str, _AUTOCAST),
    "fp16_backend": _unneeded(str, _AUTOCAST),
    "fp16_opt_level": _unneeded(str, _AUTOCAST),
    "save_safetensors": _unneeded(bool, "not needed: weights are always saved as safetensors"),
    "overwrite_output_dir": _unneeded(bool, "read as leave to replace another run's checkpoints"),
    "logging_dir": _unneeded(str, "given to TensorBoard"),
    "sharded_ddp": _unneeded(str, "read as zero_1 or fully_shard"),
}
REMOVED = {
    name: removed
    for name, removed in _EVER_REMOVED.items()
    if name not in _UPSTREAM or (name == "warmup_ratio" and _STEPS_MAY_BE_RATIO)
}


def translate(args: Any) -> dict[str, tuple[Any, str]]:
    """Apply the old keywords that were given or have changed. Returns each one's value and what became of it."""
    record: dict[str, tuple[Any, str]] = dict(vars(args).get(RECORD, {}))
    for name, removed in REMOVED.items():
        value = getattr(args, name, None)
        if value is None or (name in record and record[name][0] == value):
            continue
        meaning = removed.meaning(value)
        outcome = meaning if isinstance(meaning, str) else _set_successors(args, name, meaning, name in record)
        record[name] = (value, outcome)
        shown = "..." if name.endswith("token") else repr(value)
        warnings.warn(f"transformers has removed {name}={shown}; it is {outcome}.", stacklevel=2)
    if not _STEPS_MAY_BE_RATIO and isinstance(args.warmup_steps, float):
        args.warmup_ratio = args.warmup_steps if 0 < args.warmup_steps < 1 else args.warmup_ratio
        args.warmup_steps = int(args.warmup_steps)
    vars(args)[RECORD] = record
    return {name: entry for name, entry in record.items() if not name.endswith("token")}


def _set_successors(args: Any, name: str, successors: Mapping[str, Any], replace: bool) -> str:
    for successor, value in successors.items():
        current = getattr(args, successor)
        # A fraction in warmup_steps is an earlier ratio.
        untouched = not current or current == _default(successor) or (name == "warmup_ratio" and current < 1)
        if not (untouched or replace or current == value):
            return f"overruled by {successor}, which is set too"
        setattr(args, successor, value)
    return f"translated to {', '.join(successors)}"
