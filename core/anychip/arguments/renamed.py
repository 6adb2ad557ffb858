"""Translates the keywords of other releases of transformers into those that the installed release has."""

import dataclasses
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from transformers import TrainingArguments

from anychip.errors import SettingError, warn

#: Where an arguments object remembers each such keyword's value when it was translated, and what became of it.
RECORD = "_anychip_translations"

_UPSTREAM = {field.name: field for field in dataclasses.fields(TrainingArguments)}
# From 5.0 a fraction in warmup_steps is a ratio.
_STEPS_MAY_BE_RATIO = int(transformers.__version__.split(".")[0]) >= 5


#: From a keyword's value and the arguments, makes its successor's value.
Conversion = Callable[[Any, TrainingArguments], object]


@dataclass(frozen=True)
class Keyword:
    """A keyword of another release."""

    type: type
    #: What becomes of it, in words for the user.
    outcome: str
    #: The field that it sets, if any.
    successor: str | None = None
    convert: Conversion = lambda value, args: value
    #: Whether our loops meet its purpose in their own way.
    is_unneeded: bool = False


def default_of(name: str) -> object:
    field = _UPSTREAM[name]
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def _sets(successor: str, kind: type, convert: Conversion = lambda value, args: value) -> Keyword:
    return Keyword(kind, f"translated to {successor}", successor, convert)


def _switches(successor: str, setting: object) -> Keyword:
    return _sets(successor, bool, lambda on, _: setting if on else default_of(successor))


def _unneeded(kind: type, reason: str) -> Keyword:
    return Keyword(kind, f"not needed: {reason}", is_unneeded=True)


def _warmup(ratio: float, _: TrainingArguments) -> float:
    if not 0 <= ratio <= 1:
        raise SettingError(f"warmup_ratio is {ratio}. Give a fraction of the run between 0 and 1.")
    # warmup_steps=1.0 would be a single step.
    return min(ratio, math.nextafter(1, 0))


def _repository(_: str, args: TrainingArguments) -> str:
    name = getattr(args, "push_to_hub_model_id", None) or Path(args.output_dir or "trainer_output").name
    return "/".join(filter(None, (getattr(args, "push_to_hub_organization", None), name)))


_AUTOCAST = "the backend supplies mixed precision"
_BLOCKS = "each of the model's blocks is sharded"
_ONLY_OFF = "accepted only where it asks for nothing"
#: Keywords that some supported release no longer has.
OLDER = {
    "evaluation_strategy": _sets("eval_strategy", str),
    "warmup_ratio": _sets("warmup_steps", float, _warmup),
    "per_gpu_train_batch_size": _sets("per_device_train_batch_size", int),
    "per_gpu_eval_batch_size": _sets("per_device_eval_batch_size", int),
    "push_to_hub_token": _sets("hub_token", str),
    "push_to_hub_model_id": _sets("hub_model_id", str, _repository),
    "push_to_hub_organization": _sets("hub_model_id", str, _repository),
    "torchdynamo": _sets("torch_compile_backend", str),
    "xpu_backend": _sets("ddp_backend", str),
    "group_by_length": _switches("train_sampling_strategy", "group_by_length"),
    "adafactor": _switches("optim", "adafactor"),
    "include_inputs_for_metrics": _switches("include_for_metrics", ["inputs"]),
    "include_tokens_per_second": _switches("include_num_input_tokens_seen", "all"),
    "ray_scope": Keyword(str, "given to Ray Tune"),
    "half_precision_backend": _unneeded(str, _AUTOCAST),
    "fp16_backend": _unneeded(str, _AUTOCAST),
    "fp16_opt_level": _unneeded(str, _AUTOCAST),
    "fsdp_min_num_params": _unneeded(int, _BLOCKS),
    "fsdp_transformer_layer_cls_to_wrap": _unneeded(str, _BLOCKS),
    "save_safetensors": Keyword(bool, "not needed on transformers 5, which always writes safetensors"),
    "overwrite_output_dir": Keyword(bool, "read as permission to replace another run's checkpoints"),
    "logging_dir": Keyword(str, "given to TensorBoard"),
    "sharded_ddp": Keyword(str, "read as zero_1 or fully_shard"),
    "dispatch_batches": Keyword(bool, "read as that of accelerator_config"),
    "split_batches": Keyword(bool, "read as that of accelerator_config"),
    "jit_mode_eval": Keyword(bool, _ONLY_OFF),
    "mp_parameters": Keyword(str, _ONLY_OFF),
    "past_index": Keyword(int, _ONLY_OFF),
    "tpu_metrics_debug": Keyword(bool, _ONLY_OFF),
    "tpu_num_cores": Keyword(int, _ONLY_OFF),
    "use_ipex": Keyword(bool, _ONLY_OFF),
    "use_legacy_prediction_loop": Keyword(bool, _ONLY_OFF),
}
_READ = "read by anychip itself"
# Keywords that some supported release does not have yet.
_NEWER = {
    "activation_checkpointing": _sets("gradient_checkpointing", bool),
    "activation_checkpointing_kwargs": _sets("gradient_checkpointing_kwargs", dict),
    "train_sampling_strategy": Keyword(str, _READ),
    "dataloader_in_order": Keyword(bool, _READ),
    "ddp_static_graph": Keyword(bool, _READ),
    "enable_jit_checkpoint": Keyword(bool, _READ),
}
#: For each keyword that has one, the field that it sets.
SUCCESSORS = {name: keyword.successor for name, keyword in {**OLDER, **_NEWER}.items() if keyword.successor}
#: Those that the installed release lacks, or keeps only in name.
REMOVED = {
    name: keyword
    for name, keyword in {**OLDER, **_NEWER}.items()
    if name not in _UPSTREAM or (name == "warmup_ratio" and _STEPS_MAY_BE_RATIO)
}


def translate(args: Any) -> dict[str, tuple[object, str]]:
    """Apply the keywords that were given or have changed. Return each one's value and what became of it."""
    record: dict[str, tuple[object, str]] = dict(vars(args).get(RECORD) or {})
    for name, keyword in REMOVED.items():
        value = getattr(args, name, None)
        if value is None or (name in record and record[name][0] == value):
            continue
        stands = _set_successor(args, name, value, replace=name in record)
        record[name] = (value, keyword.outcome if stands else f"overruled by {keyword.successor}, which is set too")
        if name == "ray_scope":
            os.environ["RAY_SCOPE"] = value
        if name in OLDER:
            shown = "..." if name.endswith("token") else repr(value)
            warn(f"transformers has removed {name}={shown}; it is {record[name][1]}.")
    if not _STEPS_MAY_BE_RATIO and isinstance(args.warmup_steps, float):
        args.warmup_ratio = args.warmup_steps if 0 < args.warmup_steps < 1 else args.warmup_ratio
        args.warmup_steps = int(args.warmup_steps)
    # transformers 4.57 has this one, and reads it only in the loop that we replace.
    if getattr(args, "include_tokens_per_second", None) and args.include_num_input_tokens_seen in ("no", False):
        args.include_num_input_tokens_seen = "all"
    vars(args)[RECORD] = record
    return {name: entry for name, entry in record.items() if not name.endswith("token")}


def _set_successor(args: TrainingArguments, name: str, value: object, *, replace: bool) -> bool:
    """Set the keyword's successor. Return false if that has a value of its own, and so wins."""
    keyword = REMOVED[name]
    if keyword.successor is None:
        return True
    wanted, current = keyword.convert(value, args), getattr(args, keyword.successor)
    # A fraction in warmup_steps is an earlier ratio.
    untouched = not current or current == default_of(keyword.successor) or (name == "warmup_ratio" and current < 1)
    if stands := untouched or replace or current == wanted:
        setattr(args, keyword.successor, wanted)
    return bool(stands)


def superseded_keywords(args: TrainingArguments) -> set[str]:
    """Name the keywords that were given, and for which a successor now speaks."""
    return SUCCESSORS.keys() & (vars(args).get(RECORD) or {})


def without_warning(**keywords: object) -> dict[str, object]:
    """Extend keywords that have no successor, so that `anychip.TrainingArguments` takes them as already reported."""
    record = {name: (value, REMOVED[name].outcome) for name, value in keywords.items() if name in REMOVED}
    return {**keywords, RECORD: record}
