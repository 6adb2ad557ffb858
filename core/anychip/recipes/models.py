"""Loads a model and its tokenizer, and decides which weights are trained."""

import copy
import dataclasses
from contextlib import AbstractContextManager
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn
from transformers import AutoConfig, AutoTokenizer, PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from anychip.checkpoints import pretrained
from anychip.errors import SettingError, suggestion, warn
from anychip.recipes import adapters, quantising
from anychip.recipes.remedies import loading
from anychip.recipes.saved_adapter import BaseSettings, SavedAdapter
from anychip.recipes.settings.job import DTYPE_KEYS, DTYPES, Job

Tokenizer = PreTrainedTokenizerBase

_NO_LIMIT = 2**20
#: How alike two names must be for one to be a slip.
_MISSPELT = 0.85


@dataclass(frozen=True)
class LoadedModel:
    model: PreTrainedModel
    tokenizer: Tokenizer
    #: The ids of the tokens that were added.
    new_tokens: list[int]
    #: The weights that the saved model lacked, and that start at random.
    untrained: list[str]


@dataclass(frozen=True)
class ModelRequest:
    """What to load, and what a quantised model must know of the hardware as it loads."""

    #: Its `model` is the base model, even where the user named an adapter.
    job: Job
    adapter: SavedAdapter | None
    device: torch.device
    precision: str
    may_shard: bool


def base_job(job: Job, adapter: SavedAdapter | None) -> Job:
    """Return the job with the model under any adapter as its `model`. It has a `base_model` only in that case."""
    if adapter is None:
        return dataclasses.replace(job, base_model=None)
    return dataclasses.replace(job, model=adapter.base, base_model=adapter.base, model_revision=adapter.revision)


def hub_options(job: Job) -> dict[str, Any]:
    return {"trust_remote_code": job.trust_remote_code, "revision": job.model_revision or "main"}


def loading_model(job: Job) -> AbstractContextManager[None]:
    if job.base_model:
        return loading(f"the adapter's base model {job.model!r}", "Give its folder or its name as --base-model.")
    remedy = "Give a name on the Hugging Face Hub, or a folder with a saved model and tokenizer."
    return loading(f"the model {job.model or job.model_config!r}", remedy)


def _overrides(job: Job, adapter: SavedAdapter | None) -> dict[str, Any]:
    earlier = adapter.base_settings.config_overrides if adapter and adapter.base_settings else {}
    return {key: value for key, value in {**earlier, **(job.config_overrides or {})}.items() if key not in DTYPE_KEYS}


def load_config(job: Job, adapter: SavedAdapter | None) -> PretrainedConfig:
    overrides = _overrides(job, adapter)
    with loading_model(job):
        if isinstance(job.model_config, dict):
            own = {key: value for key, value in job.model_config.items() if key not in DTYPE_KEYS}
            return _config_from({**own, **overrides})
        name = job.model or job.model_config or ""
        config, unknown = AutoConfig.from_pretrained(name, return_unused_kwargs=True, **hub_options(job), **overrides)
    for key in unknown.keys() & overrides.keys():
        raise SettingError(f"--config-overrides has {key!r}, which {name} lacks.{suggestion(key, config.to_dict())}")
    if adapter and adapter.labels:
        set_labels(config, adapter.labels, adapter.base_settings.problem_type if adapter.base_settings else None)
    return cast(PretrainedConfig, config)


def set_labels(config: Any, names: list[str], problem_type: str | None) -> None:
    config.id2label = dict(enumerate(names))
    config.label2id = {name: number for number, name in enumerate(names)}
    config.problem_type = problem_type


def weight_type(name: str, config: PretrainedConfig) -> torch.dtype:
    stored = str(config.dtype or "float32").removeprefix("torch.")
    return cast(torch.dtype, getattr(torch, stored if name == "auto" else DTYPES.get(name, name)))


def base_settings(request: ModelRequest, config: PretrainedConfig, *, classifies: bool) -> BaseSettings:
    """Describe the base model for the adapter that is trained on it."""
    return BaseSettings(
        config_overrides=_overrides(request.job, request.adapter),
        labels=[name for _, name in sorted((config.id2label or {}).items())] if classifies else None,
        problem_type=config.problem_type if classifies else None,
        dtype=str(weight_type(request.job.dtype, config)).removeprefix("torch."),
        bits=request.job.bits,
    )


def _config_from(values: dict[str, Any]) -> PretrainedConfig:
    if "model_type" not in values:
        raise SettingError("--model-config has no model_type. Give one, such as gpt2.")
    config, usual = AutoConfig.for_model(**values), AutoConfig.for_model(values["model_type"])
    # A configuration keeps any key that it does not know, and a model may or may not read it.
    for key in (key for key in values if key in vars(config) and not hasattr(usual, key)):
        unknown = f"The configuration of {config.model_type} has no {key!r}"
        if nearest := get_close_matches(key, usual.to_dict(), 1, _MISSPELT):
            raise SettingError(f"{unknown}. Did you mean {nearest[0]!r}?")
        warn(f"{unknown} of its own, so the model may not read it.")
    return config


def load_tokenizer(job: Job, adapter: SavedAdapter | None) -> Tokenizer:
    own = job.tokenizer or (str(adapter.folder) if adapter and adapter.has_tokenizer else None)
    name = own or job.model or str(job.model_config)
    name = str(Path(name).parent) if Path(name).is_file() else name
    remedy = "Save one beside the model with tokenizer.save_pretrained, or give --tokenizer."
    with loading(f"the tokenizer of {name!r}", remedy):
        options = {"trust_remote_code": job.trust_remote_code} if own else hub_options(job)
        tokenizer = AutoTokenizer.from_pretrained(name, **options)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise SettingError(f"The model {name!r} has no tokenizer. {remedy}")
    return tokenizer


def _building_options(job: Job, config: PretrainedConfig) -> dict[str, Any]:
    attention = {"attn_implementation": job.attn_implementation} if job.attn_implementation else {}
    return {"dtype": weight_type(job.dtype, config), "trust_remote_code": job.trust_remote_code, **attention}


def empty_model(job: Job, auto_class: Any, config: PretrainedConfig) -> PreTrainedModel:
    """Build the model on the meta device, from its configuration alone."""
    with loading_model(job), torch.device("meta"):
        return cast(PreTrainedModel, auto_class.from_config(config, **_building_options(job, config)))


def load_model(request: ModelRequest, auto_class: Any, config: PretrainedConfig) -> LoadedModel:
    """Load the model, with an embedding for every token. The same seed gives the same new weights."""
    job, adapter = request.job, request.adapter
    _check_stored_quantisation(job, config)
    tokenizer = load_tokenizer(job, adapter)
    known = len(tokenizer)
    tokenizer.add_tokens(job.special_tokens or [], special_tokens=True)
    if tokenizer.pad_token is None:  # Language models have none.
        tokenizer.add_special_tokens({"pad_token": tokenizer.eos_token or "[PAD]"})
    if adapter and len(tokenizer) > known:
        raise SettingError(
            f"The adapter {adapter.folder} has no embedding for {tokenizer.convert_ids_to_tokens(known)!r}. Make a "
            "model of it with `anychip merge`, and give that as --model."
        )
    untrained: list[str] = []
    with loading_model(job):
        if job.dry_run:
            model = empty_model(job, auto_class, config)
            untrained = _probably_untrained(job, model)
        elif job.model:
            model, untrained = _read_model(request, auto_class, config)
        else:
            model = auto_class.from_config(config, **_building_options(job, config))
        present = cast(nn.Embedding, model.get_input_embeddings()).weight.shape[0]
        wanted = (adapter and adapters.saved_vocabulary(adapter, model)) or max(present, len(tokenizer))
        if wanted != present:
            model.resize_token_embeddings(wanted, mean_resizing=not (job.dry_run or adapter))
    set_padding_token(model, tokenizer)
    return LoadedModel(model, tokenizer, list(range(known, len(tokenizer))), untrained)


def _check_stored_quantisation(job: Job, config: PretrainedConfig) -> None:
    if not quantising.is_stored_quantised(config):
        return
    stored = f"{job.model or job.model_config} is stored quantised"
    if job.bits:
        raise SettingError(f"{stored} already. Drop --load-in-{job.bits}bit.")
    if not (job.lora or job.eval_only):
        raise SettingError(f"{stored}, and such weights cannot be trained themselves. Add --lora and --no-merge.")
    if job.merge and not job.eval_only:
        raise SettingError(
            f"{stored}, so the adapter could not be merged into it. Give --no-merge, and afterwards `anychip merge` "
            "with the unquantised model as --base-model. Or train that one with --load-in-4bit."
        )


def _read_model(request: ModelRequest, auto_class: Any, config: PretrainedConfig) -> tuple[PreTrainedModel, list[str]]:
    job = request.job
    options = {**hub_options(job), **_building_options(job, config)}
    if job.bits or job.attn_implementation:  # This refuses an attention that is not here, before any download.
        empty = empty_model(job, auto_class, copy.deepcopy(config))
    if job.bits:
        compute_dtype = weight_type(request.precision, config) if request.precision in ("bf16", "fp16") else empty.dtype
        options["quantization_config"] = quantising.bitsandbytes_config(
            empty, job.bits, compute_dtype, is_sharded=request.may_shard
        )
    if job.bits or quantising.is_stored_quantised(config):
        options["device_map"] = {"": request.device}  # transformers would choose a device for itself.
    model, report = pretrained.load_model(
        auto_class, str(job.model), config=config, ignore_mismatched_sizes=True, output_loading_info=True, **options
    )
    return model, untrained_weights(report)


def untrained_weights(report: dict[str, Any]) -> list[str]:
    """Name the weights that `from_pretrained` found missing, or in another shape."""
    resized = (key if isinstance(key, str) else key[0] for key in report["mismatched_keys"])
    return sorted({*report["missing_keys"], *resized})


def set_padding_token(model: PreTrainedModel, tokenizer: Tokenizer) -> None:
    """A classifier finds an example's last token by this id."""
    for settings in (model.config, getattr(model, "generation_config", None)):
        if settings is not None:
            settings.pad_token_id = tokenizer.pad_token_id


def _probably_untrained(job: Job, model: PreTrainedModel) -> list[str]:
    """Name a new classifier's weights without opening the saved ones, and warn if a folder has none."""
    if not job.model:
        return []
    if Path(job.model).is_dir() and not any(
        each.suffix in (".safetensors", ".bin") for each in Path(job.model).iterdir()
    ):
        warn(f"The run itself would be refused: {job.model} has no weights.")
    if type(model).__name__ in (model.config.architectures or ()) or model.get_output_embeddings() is not None:
        return []
    body = set(model.base_model.parameters())
    return sorted(name for name, weight in model.named_parameters() if weight not in body)


def longest_input(job: Job, loaded: LoadedModel) -> int:
    model = loaded.model
    positions = getattr(model.config, "max_position_embeddings", None) or 0
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if (unused := getattr(table, "padding_idx", None)) is not None:  # RoBERTa's positions begin after it.
        positions -= unused + 1
    limit = positions if positions > 0 else _NO_LIMIT
    if (job.max_length or 0) > limit:
        raise SettingError(f"--max-length is {job.max_length}, but the model takes {limit} tokens. Give no more.")
    return job.max_length or int(min(loaded.tokenizer.model_max_length, limit))


def choose_trained_weights(job: Job, adapter: SavedAdapter | None, loaded: LoadedModel, peft_task: str) -> nn.Module:
    """Return the model to train or evaluate, with its lower layers frozen, and inside its adapters."""
    base = loaded.model
    packed = quantising.layers_to_pack(base, job.bits) if base.device.type == "meta" else []
    lower = _lower_modules(job, loaded) if job.freeze_layers and not job.eval_only else []
    model: nn.Module = base
    if adapter:
        model = adapters.with_saved_adapter(base, adapter, trains=not job.eval_only)
    elif (job.lora and not job.eval_only) or getattr(base, "is_quantized", False):
        # transformers' Trainer takes a quantised model only inside adapters. New ones change nothing.
        model = adapters.with_lora(job, base, peft_task, loaded.untrained, loaded.new_tokens)
    quantising.pack_empty_layers(packed, job.bits)
    for module in lower:
        module.requires_grad_(False)
    if not job.eval_only and not any(weight.requires_grad for weight in model.parameters()):
        raise SettingError(f"--freeze-layers {job.freeze_layers} leaves nothing to train. Freeze fewer.")
    return model


def _lower_modules(job: Job, loaded: LoadedModel) -> list[nn.Module]:
    base = loaded.model.base_model
    depth = getattr(loaded.model.config, "num_hidden_layers", None)
    layers = next((found for found in base.modules() if isinstance(found, nn.ModuleList) and len(found) == depth), None)
    if layers is None:
        raise SettingError(f"The layers of {type(base).__name__} cannot be told apart. Drop --freeze-layers.")
    if job.freeze_layers > len(layers):
        raise SettingError(f"--freeze-layers is {job.freeze_layers}, but the model has {len(layers)}. Give no more.")
    inside = set(layers.modules())
    embeddings = [
        module
        for name, module in base.named_modules()
        if module not in inside and (isinstance(module, nn.Embedding) or name.endswith("embeddings"))
    ]
    if loaded.new_tokens:  # They have yet to be learnt.
        words = loaded.model.get_input_embeddings()
        embeddings = [module for module in embeddings if words not in set(module.modules())]
    return [*embeddings, *layers[: job.freeze_layers]]
