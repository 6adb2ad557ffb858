"""Plans a job of `anychip train` from the model's configuration alone, for hardware that need not be here."""

import json
import os
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import PretrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from anychip.arguments.keywords import with_environment
from anychip.arguments.reading import argument_choices
from anychip.arguments.settings import read_settings
from anychip.conversion import SIZE
from anychip.errors import SettingError, describe
from anychip.planning.forecasts import LayoutPlan
from anychip.planning.planner import plan_for
from anychip.planning.target import Target, named_target
from anychip.planning.workload import OptimizerRecipe, Workload, kept_keywords, micro_batch_sizes
from anychip.recipes import models
from anychip.recipes.adapters import saved_vocabulary
from anychip.recipes.optimizers import optimizer_for
from anychip.recipes.quantising import count_weights, is_stored_quantised
from anychip.recipes.saved_adapter import SavedAdapter
from anychip.recipes.settings.config_files import setting_name
from anychip.recipes.settings.job import CAUSAL, CLASSIFY, Job, check_weights, flag
from anychip.recipes.settings.precedence import SettingSources
from anychip.recipes.settings.record import DERIVED, without_secrets
from anychip.recipes.settings.resolving import Settings, resolve
from anychip.recipes.settings.values import Given
from anychip.trainer.binding import vendor_arguments

_USUAL_LENGTH = 1024


def plan_layouts(
    model: str | os.PathLike[str] | None = None,
    *,
    devices: int | None = None,
    device_memory: str | int | None = None,
    machine: str | None = None,
    dtype: str | torch.dtype | None = None,
    config: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> LayoutPlan:
    """Predict each layout's memory and traffic, and choose one, as `anychip plan` does. No weight is read.

    `model` is a name on the Hub, a folder or a configuration file. `settings` are those of `anychip train`, such as
    `max_length`, `precision` and `lora`, and win over those in the file `config`.
    """
    keywords = {**settings, **({"model": os.fspath(model)} if model else {})}
    if dtype is not None:
        keywords["dtype"] = str(dtype).removeprefix("torch.")
    flags = {setting_name(name): Given(value, "the keywords") for name, value in keywords.items()}
    sources = SettingSources(configs=[os.fspath(config)] if config else [], flags=flags)
    return plan_job(sources, devices=devices, device_memory=device_memory, machine=machine)


def plan_job(
    sources: SettingSources, *, devices: object, device_memory: str | int | None, machine: str | None
) -> LayoutPlan:
    settings = resolve(sources)
    adapter = settings.find_adapter()
    job, args = models.base_job(settings.job, adapter), settings.arguments()
    check_weights(job)
    if not (job.model or job.model_config):
        raise SettingError("--model is missing. Give a model's name, its folder or its config.json.")
    choices = with_environment(argument_choices(args, vendor_arguments()))
    asked = {name: choices[name].value for name in ("backend", "precision") if name in choices}
    count = SIZE.require(devices, "--devices") if devices is not None else job.nproc if job.nproc > 1 else None
    target = named_target(machine, count, device_memory, **asked)
    loop, config = read_settings(args, choices, target.devices), models.load_config(job, adapter)
    task, length = job.task or _likely_task(config), _length(job, config)
    weight_type = models.weight_type(job.dtype, config)
    # The others need their hardware to be built, and keep as little as sdpa does.
    attention = job.attn_implementation if job.attn_implementation in (None, "eager", "sdpa") else "sdpa"
    model = _model_to_train(replace(job, attn_implementation=attention, eval_only=False), adapter, config, task)
    keywords = kept_keywords(choices, target)
    is_off = bool(settings.given.keys() & {"activation_checkpointing", "gradient_checkpointing"})
    workload = Workload.of(
        loop,
        target,
        batches={size: _made_up_batch(task, config, size, length) for size in micro_batch_sizes(loop.micro_batch_size)},
        keeps_micro_batch_size="per_device_train_batch_size" in settings.given,
        recomputing=(True,) if loop.activation_checkpointing is not None else (False,) if is_off else (False, True),
        optimizer=_optimizer(settings, args, model),
        keywords=keywords,
        loss_only=not args.label_smoothing_factor,
    )
    plan = plan_for(model, workload, target, lists_all=True)
    plan.training = _described(model, workload, target, weight_type, job.bits, length)
    if machine is None and "backend" not in asked:
        plan.notes.append(f"The backend is this machine's, {target.backend}. For another, give --backend or --machine.")
    if attention != job.attn_implementation:
        plan.notes.append(f"The attention {job.attn_implementation} is counted as {attention}.")
    if is_stored_quantised(config):
        plan.notes.append("The weights are counted unquantised.")
    if plan.chosen:
        plan.command = _command(sources, settings, plan, task)
    return plan


def _likely_task(config: PretrainedConfig) -> str:
    classifies = any(name.endswith("SequenceClassification") for name in config.architectures or ())
    is_encoder = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False)
    return CLASSIFY if classifies or is_encoder or config.is_encoder_decoder else CAUSAL


def _length(job: Job, config: PretrainedConfig) -> int:
    positions = getattr(config, "max_position_embeddings", None)
    if positions and (job.max_length or 0) > positions > 0:
        raise SettingError(f"--max-length is {job.max_length}, but the model takes {positions} tokens. Give no more.")
    return job.max_length or min(positions or _USUAL_LENGTH, _USUAL_LENGTH)


def _model_to_train(job: Job, adapter: SavedAdapter | None, config: PretrainedConfig, task: str) -> nn.Module:
    head, peft_task = ("CausalLM", "CAUSAL_LM") if task == CAUSAL else ("SequenceClassification", "SEQ_CLS")
    if getattr(config, "pad_token_id", None) is None:
        config.pad_token_id = 0
    config.use_cache = False
    model = models.empty_model(job, getattr(transformers, f"AutoModelFor{head}"), config)
    if adapter and (vocabulary := saved_vocabulary(adapter, model)):
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    tokenizer: Any = None
    return models.choose_trained_weights(job, adapter, models.LoadedModel(model, tokenizer, [], []), peft_task)


def _made_up_batch(task: str, config: PretrainedConfig, size: int, length: int) -> dict[str, torch.Tensor]:
    """Examples of the full length. Of several, one is padded, since a model then keeps a mask for attention."""
    ids, mask = torch.ones(2, size, length, dtype=torch.long).unbind()
    mask[1:2, -1] = 0
    classes = torch.zeros(size, dtype=torch.long if (config.num_labels or 0) > 1 else torch.float32)
    return {"input_ids": ids.clone(), "attention_mask": mask.clone(), "labels": ids if task == CAUSAL else classes}


def _optimizer(settings: Settings, args: transformers.TrainingArguments, model: Any) -> OptimizerRecipe:
    try:
        return optimizer_for(settings["optim"], args) or transformers.Trainer.get_optimizer_cls_and_kwargs(args, model)
    except (ImportError, ValueError) as error:
        raise SettingError(f"The optimizer {settings['optim']} cannot be built here ({describe(error)}).") from error


def _described(
    model: nn.Module, workload: Workload, target: Target, dtype: torch.dtype, bits: int | None, length: int
) -> str:
    total = count_weights(model)
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    types = (f"{bits} bits and " if bits else "") + str(dtype).removeprefix("torch.")
    return (
        f"{total:,} weights in {types}, "
        f"{'all' if trained == total else f'of which {trained:,} are'} trained, with {workload.optimizer[0].__name__} "
        f"and precision {target.precision}. A step has {workload.step_size} examples of {length} tokens."
    )


def _command(sources: SettingSources, settings: Settings, plan: LayoutPlan, task: str) -> str:
    assert plan.chosen is not None
    given = {name: each.value for name, each in settings.given.items() if each.source != DERIVED}
    flags: dict[str, object] = {"task": task} if "task" not in given else {}
    flags |= {
        name: sources.flags[name].value if name == "model" else given[name] for name in sources.flags if name in given
    }
    for name in ("nproc", "layout", "gradient_accumulation_steps", "effective_batch_size", "gradient_checkpointing"):
        flags.pop(name, None)
    flags |= plan.chosen.settings
    if not given.keys() & {"train_file", "dataset"}:
        flags["train_file"] = "DATA"
    hosts, ranks = plan.devices // plan.devices_per_host, plan.devices_per_host
    if hosts > 1:
        start = f"torchrun --nnodes {hosts} --nproc-per-node {ranks} --node-rank N --master-addr HOST -m anychip train"
    else:
        start = "anychip train"
        flags |= {"nproc": ranks} if ranks > 1 or "nproc" in given else {}
    earlier = ["--from-run", sources.from_run] if sources.from_run else []
    words = [word for name, value in without_secrets(flags).items() for word in _flag_words(name, value)]
    return f"{start} {shlex.join([*sources.configs, *earlier, *words])}"


def _flag_words(name: str, value: object) -> list[str]:
    if isinstance(value, list):
        return [flag(name), *map(str, value)]
    text = json.dumps(value) if isinstance(value, bool | Mapping) else str(value)
    return [flag(name)] if value is True else [flag(name), text]


def is_a_models_configuration(path: str) -> bool:
    try:
        return "model_type" in json.loads(Path(path).read_text(encoding="utf-8"))
    except (OSError, ValueError, TypeError):
        return False
