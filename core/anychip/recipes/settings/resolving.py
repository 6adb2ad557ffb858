"""Checks and types the layers of settings, and fills in what follows from them."""

import dataclasses
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from transformers import SchedulerType
from transformers.training_args import OptimizerNames

from anychip.arguments.renamed import REMOVED, SUCCESSORS, without_warning
from anychip.errors import AnychipError, SettingError, suggestion, warn
from anychip.recipes.optimizers import CYCLICAL, OPTIMIZERS
from anychip.recipes.saved_adapter import SavedAdapter, find_adapter
from anychip.recipes.settings.config_files import PATHS, SUFFIXES, Layer, setting_name, with_paths
from anychip.recipes.settings.job import DTYPE_KEYS, DTYPES, Job, flag
from anychip.recipes.settings.precedence import SettingSources, stacked
from anychip.recipes.settings.record import DERIVED, FILE_NAME, Record
from anychip.recipes.settings.values import Given, SettingSpec, settings_of, spelt
from anychip.trainer import TrainingArguments

_JOB = Job.__dataclass_fields__.keys()
_STOCK_NAMES = {"optim": [name.value for name in OptimizerNames], "lr_scheduler_type": [n.value for n in SchedulerType]}
_LOWER_IS_BETTER = ("loss", "perplexity", "mse", "mae")


@cache
def known_settings() -> dict[str, SettingSpec]:
    """Describe every setting: the command's own, and the training arguments."""
    job = settings_of(Job)
    known = {**job, **settings_of(TrainingArguments), **job}
    # These take more than their declared types say.
    wider: dict[str, set[type]] = {
        "resume_from_checkpoint": {bool},
        "speedups": {bool, list},
        "verify": {bool},
        "master_weights": {bool},
        "shard_vocabulary": {bool},
        "offload": {bool},
        "fsdp": {list},
        "warmup_steps": {int, float},
    }
    changes: dict[str, dict[str, Any]] = {name: {"kinds": known[name].kinds | more} for name, more in wider.items()}
    changes["optim"] = {"choices": ()}  # Any import path will do.
    changes["lr_scheduler_type"] = {"choices": (*_STOCK_NAMES["lr_scheduler_type"], CYCLICAL)}
    return {name: dataclasses.replace(setting, **changes.get(name, {})) for name, setting in known.items()}


@dataclass
class Settings:
    """The typed settings of one run, by name."""

    #: Those that are not at their defaults.
    given: Layer
    from_run: str | None = None
    repeated: Record | None = None

    def __getitem__(self, name: str) -> Any:
        return self.given[name].value if name in self.given else known_settings()[name].default

    @property
    def job(self) -> Job:
        return Job(**{name: given.value for name, given in self.given.items() if name in _JOB})

    def derive(self, **values: object) -> None:
        """Fill in the settings that nobody gave."""
        self.given.update({name: Given(value, DERIVED) for name, value in values.items() if name not in self.given})

    def find_adapter(self) -> SavedAdapter | None:
        """Read the adapter that `model` names, if it does, and fill in what follows from training adapters."""
        job = self.job
        adapter = find_adapter(job.model, job.model_revision, job.base_model) if job.model else None
        if adapter is not None:
            self.derive(lora=True)
        elif job.base_model and not self.given["base_model"].is_inherited:
            raise SettingError("--base-model is the model under an adapter, and --model is no adapter. Drop it.")
        if self["lora"] and self["push_to_hub"]:
            self.derive(hub_strategy="end")
        return adapter

    def beyond_arguments(self) -> list[str]:
        """Name the settings whose values only the command can honour."""
        return [name for name, stock in _STOCK_NAMES.items() if self[name] not in stock]

    def arguments(self, **changes: object) -> TrainingArguments:
        """Build the training arguments."""
        left_out = {*_JOB, *self.beyond_arguments()}
        values = {name: given.value for name, given in self.given.items() if name not in left_out}
        if values.get("resume_from_checkpoint") is False:
            del values["resume_from_checkpoint"]
        if changes.get("overwrite_output_dir"):  # transformers has removed it, but the command has not.
            values.update(without_warning(overwrite_output_dir=True))
        try:
            return TrainingArguments(**{**values, **changes})
        except AnychipError:
            raise
        except (ValueError, TypeError, OSError, ImportError) as error:
            raise SettingError(f"The training arguments are invalid: {error}") from error


def resolve(sources: SettingSources) -> Settings:
    """Read, check and stack the layers."""
    layers, repeated = sources.read()
    if repeated is not None:
        layers[0] = _still_meaningful(layers[0])
    settings = Settings(stacked(map(_typed, layers), SUCCESSORS), sources.from_run, repeated)
    for name in settings.given.keys() & PATHS:
        # So that the record of the run means the same from any working folder.
        settings.given[name] = with_paths(settings.given[name], _existing)
    _take_dtype_from_overrides(settings)
    _name_optimizer(settings)
    _derive(settings)
    return settings


def _existing(name: str) -> Path | None:
    return Path(path).absolute() if os.path.exists(path := os.path.expanduser(name)) else None  # noqa: PTH110, PTH111


def _take_dtype_from_overrides(settings: Settings) -> None:
    """Read a type in the model's configuration as `dtype`, unless that is given itself."""
    for name in ("config_overrides", "model_config"):
        values = settings[name] if isinstance(settings[name], dict) else {}
        for key in (key for key in DTYPE_KEYS if values.get(key) is not None):
            source = f"{key} in {flag(name)}"
            named = Given(str(values[key]).removeprefix("torch."), source, is_flag=True)
            wanted = known_settings()["dtype"].convert("dtype", named)
            settings.derive(dtype=wanted)
            if DTYPES.get(wanted, wanted) != DTYPES.get(used := settings["dtype"], used):
                warn(f"{source} is {wanted}, but {used} from {settings.given['dtype'].source} wins.")


def load_arguments(source: str | os.PathLike[str], /, **overrides: Any) -> TrainingArguments:
    """Load the training arguments of a config file, or of an earlier run: its folder, its record or its MLflow id.

    Keywords win over them. The settings of `anychip train` that are not training arguments are checked and left out.
    """
    path = Path(source)
    keywords = {setting_name(name): Given(value, "the keywords") for name, value in overrides.items()}
    if path.suffix.lower() in SUFFIXES and path.name != FILE_NAME:
        settings = resolve(SettingSources(configs=[str(path)], flags=keywords))
    else:
        settings = resolve(SettingSources(from_run=str(path), flags=keywords))
    for name in settings.beyond_arguments():
        raise SettingError(
            f"{name} is {settings[name]!r}, which only `anychip train` can build. Pass {name}= with one of "
            "transformers' names, or give the Trainer your own through optimizers=."
        )
    args = settings.arguments()
    if settings["overwrite_output_dir"]:
        vars(args)["overwrite_output_dir"] = True
    return args


def _still_meaningful(stored: Layer) -> Layer:
    """Keep an earlier run's settings that these releases have, and its defaults that have changed since."""
    known, kept = known_settings(), {}
    for name, given in stored.items():
        if name not in known:
            if not given.was_default:
                warn(f"{name} in {given.source} is left out: these releases have no such setting.")
        elif not given.was_default or (name not in REMOVED and (given.value or None) != (known[name].default or None)):
            kept[name] = given
    return kept


def _typed(layer: Layer) -> Layer:
    known, typed = known_settings(), {}
    for name, given in layer.items():
        if name not in known:
            raise _unknown(name, given)
        try:
            value = None if given.value is None else known[name].convert(name, given)
        except SettingError:
            if given.was_default:
                continue
            raise
        typed[name] = given.with_value(value)
    return typed


def _unknown(name: str, given: Given) -> SettingError:
    if given.is_flag:
        nearest = suggestion(given.source, map(flag, (*known_settings(), "from_run")))
        return SettingError(f"Unknown flag {given.source}.{nearest} See `anychip train --help`.")
    advice = suggestion(name, (*known_settings(), "extends"))
    if isinstance(given.value, dict) and any(setting_name(key) in known_settings() for key in given.value):
        advice = " Settings stand at the top of the file, not in sections."
    return SettingError(f"Unknown key {name!r} in {given.source}.{advice} See `anychip train --help`.")


def _name_optimizer(settings: Settings) -> None:
    if (given := settings.given.get("optim")) is None or "." in given.value or ":" in given.value:
        return
    names = [*OPTIMIZERS, *_STOCK_NAMES["optim"]]
    if (name := spelt(given.value)) not in names:
        raise SettingError(
            f"The optimizer {given.value!r} is not known.{suggestion(name, names)} Give {', '.join(OPTIMIZERS)}, "
            "another of transformers' names, or a class's import path such as torch.optim.NAdam."
        )
    settings.given["optim"] = given.with_value("adamw_torch" if name == "adamw" else name)


def _derive(settings: Settings) -> None:
    given = settings.given
    if any(name.startswith("lora_") for name in given):
        settings.derive(lora=True)
    if "do_train" in given and not settings["do_train"]:
        settings.derive(eval_only=True)
    if "do_eval" in given and not settings["do_eval"]:
        settings.derive(eval_fraction=0.0)
    if settings["early_stopping_patience"]:
        settings.derive(metric_for_best_model="loss")
    if "metric_for_best_model" in given and settings["save_strategy"] != "no":
        settings.derive(load_best_model_at_end=True)
    if (metric := settings["metric_for_best_model"]) and metric.removeprefix("eval_") in _LOWER_IS_BETTER:
        settings.derive(greater_is_better=False)
    _derive_intervals(settings)


def _derive_intervals(settings: Settings) -> None:
    given = settings.given
    if "evaluation_strategy" not in given:
        if settings["eval_steps"]:
            settings.derive(eval_strategy="steps")
        elif settings["load_best_model_at_end"] or settings["metric_for_best_model"]:
            by_steps = "save_steps" in given
            settings.derive(eval_strategy="steps" if by_steps else "epoch")
            if by_steps and settings["eval_strategy"] == "steps":
                settings.derive(eval_steps=settings["save_steps"])
    if settings["load_best_model_at_end"]:
        # The best model can be kept only if each one that is evaluated is saved.
        older = given.get("evaluation_strategy")
        settings.derive(save_strategy=older.value if older else settings["eval_strategy"])
        if settings["save_strategy"] == "steps":
            settings.derive(save_steps=settings["eval_steps"] or settings["logging_steps"])
