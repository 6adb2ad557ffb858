"""Reads from training arguments what they ask of the hardware."""

from collections.abc import Iterable
from typing import Any

import torch
import transformers

from anychip.arguments.choices import Choices, refuse
from anychip.arguments.deepspeed import deepspeed_values, read_config
from anychip.arguments.request import KEYWORDS, keyword_choices
from anychip.arguments.sharding import fsdp_values, parallelism_values, sharded_ddp_values, words
from anychip.contracts import ArgumentSpec, Request
from anychip.errors import AnychipError, SettingError, describe

# For each argument that the loop cannot honour: the values at which it asks for nothing, and the alternative.
_REFUSED: dict[str, tuple[tuple[Any, ...], str]] = {
    "dataloader_in_order": ((True,), "It would change which rows share a step. Leave it on."),
    "jit_mode_eval": ((False,), "Leave it off."),
    "past_index": ((-1,), "Carry the state in your own compute_loss."),
    "pipeline_parallel_size": ((1,), "Use tensor_parallel_size or fully_shard=True."),
    "train_sampling_strategy": (
        ("random", "sequential", "group_by_length"),
        "Use 'random', 'sequential' or 'group_by_length'.",
    ),
    "use_legacy_prediction_loop": ((False,), "Leave it off."),
}


def argument_choices(args: Any, vendor_arguments: Iterable[ArgumentSpec]) -> Choices:
    _refuse_unsupported(args)
    choices = keyword_choices({name: _own_field(args, name) for name in KEYWORDS}, "the argument {}".format)

    def choose(argument: str, **values: Any) -> None:
        choices.choose(f"the argument {argument}", values)

    for vendor in vendor_arguments:
        if (value := getattr(args, vendor.name, None)) is not None:
            choose(vendor.name, **_meaning(vendor, value))
    if overrides_device(args):
        choose("device", device_type=torch.device(args.device).type)
    for name in ("bf16", "fp16"):
        if getattr(args, name, False):
            choose(name, precision=name)
    if transport := getattr(args, "ddp_backend", None):
        choose("ddp_backend", transport=transport)
    if (timeout := getattr(args, "ddp_timeout", Request.timeout_seconds)) != Request.timeout_seconds:
        choose("ddp_timeout", timeout_seconds=timeout)
    for argument, values in _existing_sharding(args).items():
        choose(argument, **values)
    return choices


def _meaning(vendor: ArgumentSpec, value: Any) -> dict[str, Any]:
    try:
        return dict(vendor.meaning(value))
    except AnychipError:
        raise
    except Exception as error:
        raise SettingError(
            f"The plugin that reads the argument {vendor.name} failed on {value!r} ({describe(error)}). "
            "Correct the value, or upgrade the plugin."
        ) from error


def _own_field(args: Any, name: str) -> Any:
    # A user's field on plain arguments may share a name with ours and mean something else.
    ours = getattr(args, "_has_runtime_keywords", False) or name not in ("verify", "backend", "precision")
    value = getattr(args, name, None)
    return value if ours or name not in getattr(args, "__dataclass_fields__", ()) else None


def _existing_sharding(args: Any) -> dict[str, dict[str, Any]]:
    found = {}
    if fsdp := getattr(args, "fsdp", None):
        found["fsdp"] = fsdp_values(words(fsdp), read_config(getattr(args, "fsdp_config", None) or {}))
    if sharded_ddp := getattr(args, "sharded_ddp", None):
        found["sharded_ddp"] = sharded_ddp_values(words(sharded_ddp))
    if config := getattr(args, "parallelism_config", None):
        found["parallelism_config"] = parallelism_values(
            read_config(config) if isinstance(config, dict | str) else vars(config)
        )
    if deepspeed := getattr(args, "deepspeed", None):
        found["deepspeed"] = deepspeed_values(read_config(deepspeed))
    return found


def overrides_device(args: Any) -> bool:
    """Whether a subclass names its own device, as scripts for Apple's GPUs once had to."""
    for cls in type(args).__mro__:
        if cls is transformers.TrainingArguments or "_has_runtime_keywords" in vars(cls):
            return False
        if vars(cls).keys() & {"device", "_setup_devices"}:
            return True
    return False


def _refuse_unsupported(args: Any) -> None:
    for name, (harmless, remedy) in _REFUSED.items():
        value = getattr(args, name, None)
        if value is not None and value not in harmless:
            raise refuse(f"{name}={value!r}", remedy)
