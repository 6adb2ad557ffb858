"""Finds out before training whether the final model can be saved."""

import shutil
import tempfile
from pathlib import Path

import torch
from torch import nn
from transformers import GenerationConfig, PreTrainedModel

from anychip.errors import SettingError, warn
from anychip.planning.forecasts import amount
from anychip.recipes.models import LoadedModel
from anychip.recipes.quantising import count_weights
from anychip.recipes.remedies import first_line, remedy_for

_OF_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")


def weight_bytes(model: nn.Module, dtype: torch.dtype) -> int:
    return count_weights(model) * dtype.itemsize


def require_room(folder: Path, needed: int, what: str, otherwise: str = "") -> None:
    usage = shutil.disk_usage(next(path for path in (folder, *folder.absolute().parents) if path.exists()))
    if usage.total and usage.free < needed:  # Some network file systems give no figures.
        raise SettingError(
            f"The disk of {folder} has {amount(usage.free)} free, and {what} will take {amount(needed)}. "
            f"Free some space, or use another disk.{otherwise}"
        )


def repair_generation_config(model: PreTrainedModel) -> None:
    """Drop the settings of sampling from a model that does not sample. transformers loads them, but will not save."""
    config, usual = getattr(model, "generation_config", None), GenerationConfig()
    if config is None or config.do_sample:
        return
    if idle := [name for name in _OF_SAMPLING if getattr(config, name) not in (None, getattr(usual, name))]:
        warn(f"The model's generation settings have {', '.join(idle)} without do_sample, so they are saved without.")
        for name in idle:
            setattr(config, name, getattr(usual, name))


def rehearse(loaded: LoadedModel) -> None:
    """Save all but the weights in a temporary folder."""
    repair_generation_config(loaded.model)
    generation = loaded.model.generation_config if loaded.model.can_generate() else None
    parts = {"configuration": loaded.model.config, "generation settings": generation, "tokenizer": loaded.tokenizer}
    with tempfile.TemporaryDirectory() as scratch:
        for name, part in parts.items():
            try:
                if part is not None:
                    part.save_pretrained(scratch)
            except Exception as error:
                remedy = remedy_for(error) or "Correct that in a copy of the model's folder, and give it as --model."
                detail = " ".join(str(error).split())[:400] if isinstance(error, ValueError) else first_line(error)
                raise SettingError(
                    f"The model's {name} could not be saved after training ({detail}). {remedy}"
                ) from error
