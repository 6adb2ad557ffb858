"""What `anychip train` is to do, beside the training arguments. Each field is a flag and a key in a config file."""

import codecs
from dataclasses import dataclass, field
from typing import Any, Literal

from anychip.errors import SettingError

CLASSIFY, CAUSAL = "text-classification", "causal-lm"
#: torch's name for each type of weights.
DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
#: What a model's configuration calls it.
DTYPE_KEYS = ("dtype", "torch_dtype")


def _setting(description: str, default: object = None, *, least: float | None = None, task: str | None = None) -> Any:
    return field(default=default, metadata={"help": description, "least": least, "task": task})


@dataclass(frozen=True)
class Job:
    """The task, model and data of one `anychip train`."""

    task: Literal["text-classification", "causal-lm"] | None = _setting("text-classification or causal-lm.")

    model: str | None = _setting("A name on the Hub, or a folder. It may be an adapter or a checkpoint.")
    base_model: str | None = _setting("The model under an adapter. Default: the one that the adapter names.")
    model_revision: str | None = _setting("The model's branch, tag or commit on the Hub.")
    model_config: dict[str, Any] | str | None = _setting("Start from random weights: a name, folder, file or mapping.")
    config_overrides: dict[str, Any] | None = _setting("Changes to the model's configuration.")
    tokenizer: str | None = _setting("A tokenizer's name or folder. Default: the model's.")
    special_tokens: list[str] | None = _setting("Tokens to add to the tokenizer and the model.")
    dtype: Literal["fp32", "bf16", "fp16", "auto", "float32", "bfloat16", "float16"] = _setting(
        "The type in which weights are loaded and saved: fp32, bf16, fp16, or auto for the stored one.", "fp32"
    )
    load_in_4bit: bool = _setting("Quantise the base model to 4 bits (NF4), for QLoRA. Needs bitsandbytes.", False)
    load_in_8bit: bool = _setting("Quantise the base model to 8 bits. Needs bitsandbytes.", False)
    attn_implementation: str | None = _setting("sdpa, eager, flash_attention_2, or another of transformers' names.")
    trust_remote_code: bool = _setting("Run the code that comes with the model. Only as a flag.", False)

    train_file: str | list[str] | None = _setting(
        "One or more of CSV, TSV, JSON (Lines), Parquet, text, saved folders."
    )
    eval_file: str | None = _setting("The examples to evaluate on. Default: some are held out.")
    dataset: str | None = _setting("In place of --train-file: a data set's name on the Hub, or a saved folder.")
    dataset_config: str | None = _setting("Which of its configurations.")
    train_split: str = _setting("Its split to train on.", "train")
    eval_split: str | None = _setting("Its split to evaluate on. Default: validation, if it has one.")
    eval_fraction: float | None = _setting("The fraction to hold out. Default: 0.1, without evaluation data.", least=0)
    group_column: str | None = _setting("Its equal values are held out together. Default: the text or prompt.")
    split_seed: int = _setting("Decides which examples are held out, and which a cap keeps.", 0, least=0)
    max_train_rows: int | None = _setting("Train on a sample of this many examples.", least=1)
    max_eval_rows: int | None = _setting("Evaluate on a sample of this many examples.", least=1)
    max_length: int | None = _setting("The most tokens in an example or block. Default: the model's limit.", least=2)
    encoding: str | None = _setting("The encoding of data files that are not Unicode, such as cp1251.")
    cache_dir: str | None = _setting("Where tokenized examples are kept. Default: in the cache of datasets.")
    ignore_cache: bool = _setting("Read and tokenize the data again.", False)

    text_column: str = _setting("The column with the text.", "text")
    text_pair_column: str | None = _setting("The column with a second text.", task=CLASSIFY)
    label_column: str = _setting("The column with the class, or the number.", "label", task=CLASSIFY)
    regression: bool = _setting("Predict a number.", False, task=CLASSIFY)
    decimal_mark: Literal["point", "comma"] | None = _setting("point or comma, where 1,234 is unclear.", task=CLASSIFY)

    prompt_column: str | None = _setting("The column with the prompt: a text, or messages.", task=CAUSAL)
    completion_column: str | None = _setting("The column with its completion.", task=CAUSAL)
    separator: str = _setting("Text to put after each prompt.", "", task=CAUSAL)
    messages_column: str | None = _setting("The column with chat messages.", task=CAUSAL)
    tools_column: str | None = _setting("The column with a chat's tools. Default: tools, if it is there.", task=CAUSAL)
    tools: bool = _setting(
        "Pass no tools to the chat template, and do not check that it writes calls.", True, task=CAUSAL
    )
    instruction_column: str | None = _setting("The column with an instruction, which the user gives.", task=CAUSAL)
    input_column: str | None = _setting("The column with its input. Default: input, if it is there.", task=CAUSAL)
    output_column: str | None = _setting("The column with the answer. Default: output.", task=CAUSAL)
    chat_template: str | None = _setting("A Jinja file, chatml or plain. Default: the tokenizer's.", task=CAUSAL)
    samples: int = _setting("Generate from this many prompts for the closing summary.", 3, least=0, task=CAUSAL)
    distractors: int = _setting("Add a choice head, with this many sampled wrong completions.", 0, least=0, task=CAUSAL)
    distractor_columns: list[str] | None = _setting("Add a choice head, with these wrong completions.", task=CAUSAL)
    lm_loss_weight: float = _setting("The weight of the language loss beside a choice head.", 1.0, least=0, task=CAUSAL)
    choice_loss_weight: float = _setting("The weight of the choice head's loss.", 1.0, least=0, task=CAUSAL)

    lora: bool | None = _setting("Train LoRA adapters. Default: if any --lora-* flag is given.")
    lora_rank: int = _setting("The adapters' rank.", 8, least=1)
    lora_alpha: float | None = _setting("Their scale. Default: twice the rank.", least=0)
    lora_dropout: float = _setting("Their dropout.", 0.0, least=0)
    lora_targets: list[str] | None = _setting("The layers to adapt. Default: all linear ones.")
    merge: bool = _setting("Save only the adapter. `anychip merge` can make a model of it later.", True)
    freeze_layers: int = _setting("Freeze the embeddings and this many of the lowest layers.", 0, least=0)
    early_stopping_patience: int = _setting("Stop after this many evaluations without gain.", 0, least=0)
    early_stopping_threshold: float = _setting("The least change that is a gain.", 0.0, least=0)
    eval_only: bool = _setting("Evaluate, and do not train.", False)

    nproc: int = _setting("Train in this many processes on this machine.", 1, least=1)
    overwrite_output_dir: bool = _setting("Replace the run that is in the output folder.", False)
    dry_run: bool = _setting("Print the settings and the plan, and do not train.", False)
    mlflow_tracking_uri: str | None = _setting("Report to MLflow at this address.")
    mlflow_experiment: str | None = _setting("Report to MLflow in this experiment.")

    @property
    def bits(self) -> int | None:
        return 4 if self.load_in_4bit else 8 if self.load_in_8bit else None

    @property
    def train_files(self) -> list[str]:
        return [self.train_file] if isinstance(self.train_file, str) else self.train_file or []

    @property
    def has_instructions(self) -> bool:
        return bool(self.instruction_column or self.input_column or self.output_column)

    @property
    def has_choice_head(self) -> bool:
        return bool(self.distractors or self.distractor_columns)


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def shown_flag(name: str) -> str:
    """Return the flag as people write it: a switch that is on by default is only ever turned off."""
    return flag(f"no_{name}" if Job.__dataclass_fields__[name].default is True else name)


def check(job: Job) -> None:
    """Refuse settings that are missing, or that cannot hold together."""
    pairs = bool(job.prompt_column or job.completion_column)
    weighted = (job.lm_loss_weight, job.choice_loss_weight) != (1, 1)
    faults: dict[str, object] = {
        "--task is missing. Give text-classification or causal-lm.": not job.task,
        "--model is missing. Give a model's name or folder.": not (job.model or job.model_config),
        "--model has weights and --model-config starts without. Give one.": job.model and job.model_config,
        "--model-config is a mapping, which has no tokenizer. Give --tokenizer.": (
            isinstance(job.model_config, dict) and not job.tokenizer
        ),
        "--train-file is missing. Give it, or --dataset.": (
            not (job.train_file or job.dataset or (job.eval_only and job.eval_file))
        ),
        "--train-file and --dataset both name the training data. Give one.": job.train_file and job.dataset,
        "--eval-file and --eval-split both name the evaluation data. Give one.": job.eval_file and job.eval_split,
        f"--eval-fraction is {job.eval_fraction}. Give a fraction below 1, such as 0.1.": (job.eval_fraction or 0) >= 1,
        "--eval-fraction holds out examples, though others are given to evaluate on. Drop it, or them.": (
            job.eval_fraction and (job.eval_file or job.eval_split)
        ),
        f"--lora-dropout is {job.lora_dropout}. Give a fraction below 1.": job.lora_dropout >= 1,
        "LoRA adapts trained weights, and --model-config has none. Give --model.": job.lora and job.model_config,
        "--no-merge keeps only an adapter, and there is none. Give --lora.": not (
            job.merge or job.lora or job.eval_only
        ),
        "Give either --tools-column or --no-tools.": job.tools_column and not job.tools,
        "Give the columns of instructions, or those of chats or prompts, and not both.": (
            job.has_instructions and (pairs or job.messages_column)
        ),
        "Give both --prompt-column and --completion-column.": (
            pairs and not (job.prompt_column and job.completion_column)
        ),
        "Give either --messages-column, or --prompt-column and --completion-column.": pairs and job.messages_column,
        "A choice head chooses among completions. Give --prompt-column and --completion-column.": (
            job.has_choice_head and not pairs
        ),
        "Give either --distractors or --distractor-columns.": job.distractors and job.distractor_columns,
        "Loss weights are for a choice head. Give --distractors.": weighted and not job.has_choice_head,
        "Both loss weights are 0. Raise one.": not (job.lm_loss_weight or job.choice_loss_weight),
        f"--split-seed is {job.split_seed}. Give a number up to 4294967295.": job.split_seed >= 2**32,
        f"--encoding {job.encoding} is not known. Give a name such as cp1251.": not _is_encoding(job.encoding),
    }
    for name, setting in Job.__dataclass_fields__.items():
        task = setting.metadata["task"]
        faults[f"{shown_flag(name)} is for --task {task}. Drop it, or change the task."] = (
            task not in (None, job.task) and getattr(job, name) != setting.default
        )
    _refuse_first(faults)
    check_weights(job)


def check_weights(job: Job) -> None:
    """Refuse a way to load the weights in which they could not be trained or saved."""
    quantised = f"--load-in-{job.bits}bit"
    _refuse_first(
        {
            "Give either --load-in-4bit or --load-in-8bit.": job.load_in_4bit and job.load_in_8bit,
            f"{quantised} quantises trained weights, and --model-config has none. Give --model.": (
                job.bits and job.model_config
            ),
            f"{quantised} gives weights that cannot be trained themselves. Add --lora.": (
                job.bits and not (job.lora or job.eval_only)
            ),
        }
    )


def _refuse_first(faults: dict[str, object]) -> None:
    if fault := next((message for message, holds in faults.items() if holds), None):
        raise SettingError(fault)


def _is_encoding(name: str | None) -> bool:
    try:
        "".encode(codecs.lookup(name or "utf-8").name)
    except LookupError:
        return False
    return True
