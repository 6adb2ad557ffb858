"""The text of `anychip train --help`: the flags that matter in groups, and then the names of the others."""

import textwrap

from anychip.arguments.fields import HONOURED, TRANSLATED
from anychip.recipes.settings.job import Job, flag, shown_flag
from anychip.recipes.settings.resolving import known_settings
from anychip.trainer import TrainingArguments

_WIDTH, _INDENT = 118, 37
_USAGE = """\
usage: anychip train [CONFIG ...] [--from-run RUN] [flags]

Fine-tune a model. CONFIG is a YAML, JSON or TOML file whose keys are the flags' names. RUN is an earlier run's folder,
its anychip_run.json or its MLflow id. Flags win over CONFIG, and CONFIG over RUN. --no-NAME turns a switch off.

  anychip train --task causal-lm --model HuggingFaceTB/SmolLM2-135M-Instruct --train-file chats.jsonl --lora"""
_GROUPS = {
    "The model": """task model dtype load_in_4bit load_in_8bit attn_implementation base_model model_revision
        model_config config_overrides tokenizer special_tokens trust_remote_code""",
    "LoRA and frozen layers": "lora lora_rank lora_alpha lora_dropout lora_targets merge freeze_layers",
    "Data": """train_file eval_file dataset dataset_config train_split eval_split eval_fraction group_column split_seed
        max_train_rows max_eval_rows max_length text_column encoding cache_dir ignore_cache""",
    "Data for causal-lm (columns with the usual names need no flag)": """messages_column tools_column tools
        chat_template prompt_column completion_column separator instruction_column input_column output_column
        distractors distractor_columns lm_loss_weight choice_loss_weight""",
    "Data for text-classification": "label_column text_pair_column regression decimal_mark",
    "Training": """num_train_epochs max_steps effective_batch_size per_device_train_batch_size learning_rate
        lr_scheduler_type warmup_ratio optim weight_decay max_grad_norm max_nonfinite_steps seed""",
    "Hardware and precision": """backend backend_options plugin_options nproc precision master_weights verify speedups
        torch_compile""",
    "Layout and memory (`anychip plan` says what fits)": """layout activation_checkpointing auto_find_batch_size
        zero_1 fully_shard shard_group_size offload tensor_parallel_size tensor_parallel_plan sequence_parallel
        shard_vocabulary kv_size_multiplier pipeline_parallel_size context_parallel_size""",
    "Evaluation": """eval_only eval_on_start eval_steps eval_strategy per_device_eval_batch_size metric_for_best_model
        early_stopping_patience early_stopping_threshold samples""",
    "Output and checkpoints": """output_dir resume_from_checkpoint overwrite_output_dir save_steps save_total_limit
        async_save push_to_hub dry_run""",
    "Reports": "logging_steps report_to mlflow_tracking_uri mlflow_experiment performance_metrics profile_steps",
}
# transformers' own texts are long, and differ between its releases.
_MEANINGS = {
    "num_train_epochs": "The passes over the data.",
    "max_steps": "In place of epochs: the optimizer steps.",
    "per_device_train_batch_size": "The examples in a micro-batch. Lower it if memory runs out.",
    "learning_rate": "The peak learning rate. LoRA usually wants 1e-4 or more.",
    "lr_scheduler_type": "linear, cosine, cyclical, or transformers' others.",
    "warmup_ratio": "The fraction of the steps in which the learning rate rises.",
    "optim": "adamw (the default), adam, adafactor, sgd, rmsprop, transformers' others, or a class's import path.",
    "weight_decay": "The weight decay. Default: none.",
    "max_grad_norm": "Clip the gradient to this norm, or not at all with 0.",
    "seed": "Decides new weights, dropout and the order of the examples.",
    "precision": "What the forward pass computes in: fp32 (the default: the weights' own type), bf16, fp16, fp8, auto.",
    "torch_compile": "Compile the model.",
    "activation_checkpointing": "Recompute activations in the backward pass, to save memory.",
    "auto_find_batch_size": "Split a micro-batch that runs out of memory. The step stays the same.",
    "eval_on_start": "Evaluate before training too.",
    "eval_steps": "Evaluate after every so many steps. Default: once, at the end.",
    "eval_strategy": "epoch evaluates after each epoch.",
    "per_device_eval_batch_size": "The examples that a device evaluates at once.",
    "metric_for_best_model": "Keep the best model by this metric, such as loss or accuracy.",
    "output_dir": "Where the model goes. Default: a new dated folder in runs/.",
    "resume_from_checkpoint": "auto continues the run in --output-dir, or starts it. Or a checkpoint's folder.",
    "save_steps": "Write a checkpoint after every so many steps.",
    "save_total_limit": "Keep only so many checkpoints.",
    "push_to_hub": "Upload the model, under --hub-model-id.",
    "logging_steps": "Log after every so many steps. Default: about a hundred times in the run.",
    "report_to": "Trackers, such as tensorboard or wandb. Default: none.",
}
#: The command refuses these, or a launcher sets them.
_HIDDEN = ("do_predict", "batch_eval_metrics", "eval_do_concat_batches", "local_rank")
_OTHERS = (
    "These of transformers' training arguments are flags too, and mean what they mean there. Its older names, and "
    "those of vendors' Trainers, are translated."
)


def help_text() -> str:
    groups = {title: names.split() for title, names in _GROUPS.items()}
    sections = ["\n".join([f"{title}:", *map(_entry, names)]) for title, names in groups.items()]
    explained = {name for names in groups.values() for name in names}
    others = ({*" ".join(HONOURED.values()).split(), *TRANSLATED} & known_settings().keys()) - explained - {*_HIDDEN}
    listed = _filled(" ".join(map(flag, sorted(others))), "  ", "  ")
    return "\n\n".join([_USAGE, *sections, f"{_filled(_OTHERS, '', '')}\n{listed}"])


def _entry(name: str) -> str:
    is_ours, setting = name in Job.__dataclass_fields__, known_settings()[name]
    meaning = _MEANINGS.get(name) or (Job if is_ours else TrainingArguments).__dataclass_fields__[name].metadata["help"]
    if bool not in setting.kinds and setting.default not in (None, 0, "", -1) and "default" not in meaning.lower():
        meaning += f" Default: {setting.default}."
    value = " N" if setting.kinds <= {int, float} else "" if setting.kinds == {bool} else " VALUE"
    value = " [VALUE]" if value and bool in setting.kinds else value
    value += " ..." if value == " VALUE" and list in setting.kinds else ""
    start = f"  {shown_flag(name) if is_ours else flag(name)}{value}"
    return _filled(meaning, start.ljust(_INDENT), " " * _INDENT)


def _filled(text: str, first: str, others: str) -> str:
    return textwrap.fill(text, _WIDTH, initial_indent=first, subsequent_indent=others, break_on_hyphens=False)
