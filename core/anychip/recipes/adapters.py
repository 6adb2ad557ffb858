"""Puts a model inside PEFT's adapters: new ones for LoRA, or saved ones."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from types import ModuleType
from typing import Any, cast

import torch
from torch import nn
from transformers import PreTrainedModel

from anychip.checkpoints.files import load
from anychip.checkpoints.manifest import BESIDE_ADAPTER, verify
from anychip.errors import AnychipError, SettingError
from anychip.recipes.quantising import linear_layers
from anychip.recipes.remedies import first_line, remedy_for
from anychip.recipes.saved_adapter import SavedAdapter
from anychip.recipes.settings.job import Job
from anychip.recipes.tasks.choice_head import HEAD


def import_peft() -> ModuleType:
    try:
        return import_module("peft")
    except ImportError as error:
        raise SettingError("Adapters need peft. Install it with `pip install 'anychip[lora]'`.") from error


@contextmanager
def _adapting(model: PreTrainedModel) -> Iterator[None]:
    with warnings.catch_warnings(), torch.device("meta") if model.device.type == "meta" else nullcontext():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects it for each layer.
        warnings.filterwarnings("ignore", "Found (missing|unexpected) adapter keys")  # These are refused.
        yield


def with_lora(job: Job, model: PreTrainedModel, task: str, untrained: list[str], new_tokens: list[int]) -> nn.Module:
    peft = import_peft()
    names = {module: name for name, module in model.named_modules()}
    words, output = model.get_input_embeddings(), model.get_output_embeddings()
    tables = [words] if output is None or output.weight is words.weight else [words, output]
    # What starts at random must be trained in full, and saved with the adapters.
    in_full = sorted({name.rpartition(".")[0] for name in untrained})
    body = f"{names[model.base_model]}."
    linear = [name for name in linear_layers(model) if name.startswith(body) and name not in in_full]
    config = peft.LoraConfig(
        task_type=task,
        r=job.lora_rank,
        lora_alpha=2 * job.lora_rank if job.lora_alpha is None else job.lora_alpha,
        lora_dropout=job.lora_dropout,
        target_modules=_targets(job.lora_targets, linear),
        modules_to_save=in_full or None,
        trainable_token_indices={names[table]: new_tokens for table in tables} if new_tokens else None,
    )
    with _adapting(model):
        return cast(nn.Module, peft.get_peft_model(model, config, revision=job.model_revision))


def _targets(asked: list[str] | None, linear: list[str]) -> list[str]:
    if asked in (None, ["all-linear"]):
        return linear
    targets = [target.strip() for entry in asked or () for target in entry.split(",")]
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in linear):
            kinds = sorted({name.rpartition(".")[2] for name in linear})
            raise SettingError(f"--lora-targets has {target!r}, which the model lacks. It has: {', '.join(kinds)}.")
    return targets


def saved_vocabulary(adapter: SavedAdapter, model: PreTrainedModel) -> int | None:
    """Return how many embeddings the adapter was trained with, if it has saved them."""
    words = model.get_input_embeddings()
    path = next(name for name, module in model.named_modules() if module is words)
    found = (shape for name, shape in adapter.shapes.items() if name.startswith(f"{path}.") and name.endswith("weight"))
    return next((shape[0] for shape in found), None)


def left_untrained(adapter: SavedAdapter, untrained: Iterable[str]) -> list[str]:
    """Of the weights that the base model lacks, name those that the adapter lacks too."""
    saved = {name.replace(".base_layer.", ".") for name in adapter.shapes}
    return [name for name in untrained if name not in saved]


def with_saved_adapter(model: PreTrainedModel, adapter: SavedAdapter, *, trains: bool) -> Any:
    """Return the model inside the adapter, or refuse one that does not fit. A model without weights reads none."""
    peft, folder = import_peft(), str(adapter.folder)
    verify(adapter.folder, only_weights=True)
    try:
        config = peft.PeftConfig.from_pretrained(folder)
        if config.is_prompt_learning:
            raise SettingError(
                f"{folder} holds a learnt prompt or prefix, which no model's weights can take in. Load it in a script, "
                "with peft.PeftModel.from_pretrained."
            )
        config.inference_mode, config.base_model_name_or_path, config.revision = not trains, None, None
        with _adapting(model):
            adapted = peft.get_peft_model(model, config, revision=adapter.revision)
            if model.device.type == "meta":
                return adapted
            report = adapted.load_adapter(folder, adapted.active_adapter, is_trainable=trains, torch_device="cpu")
    except AnychipError:
        raise
    except Exception as error:
        how = str(error).splitlines()[1].strip() if "size mismatch" in str(error) else first_line(error)
        raise _misfit(adapter, how, remedy_for(error)) from error
    if report.missing_keys:
        raise _misfit(adapter, f"it has no {report.missing_keys[0]}")
    # PEFT saves new tokens' embeddings once more for a tied head, and a choice head may be left out.
    spare = (".token_adapter.", f".{HEAD}.")
    if homeless := [name for name in report.unexpected_keys if not any(part in name for part in spare)]:
        raise _misfit(adapter, f"the model has no place for {homeless[0]}")
    if (beside := adapter.folder / BESIDE_ADAPTER).exists():
        adapted.load_state_dict(load(beside), strict=False)
    return adapted


def _misfit(adapter: SavedAdapter, how: str, remedy: str | None = None) -> SettingError:
    return SettingError(
        f"The adapter {adapter.folder} cannot be put on {adapter.base} ({how}). "
        + (remedy or "Give the model that it was trained on as --base-model, and keep a classifier's classes.")
    )
