"""What the command refuses before it trains, and how it explains what other libraries refuse."""

from collections.abc import Iterator
from contextlib import contextmanager

from transformers import TrainerCallback, TrainingArguments

from anychip.errors import AnychipError, SettingError, describe, warn
from anychip.recipes.data.splits import Data
from anychip.recipes.remedies import remedy_for
from anychip.recipes.saved_adapter import SavedAdapter
from anychip.recipes.settings.job import flag
from anychip.recipes.settings.record import Record
from anychip.recipes.settings.resolving import Settings
from anychip.recipes.tasks.base import Task

_CHOOSE_THE_DATA = (
    *("task", "train_file", "eval_file", "dataset", "dataset_config", "train_split", "eval_split", "eval_fraction"),
    *("encoding", "regression", "decimal_mark", "distractor_columns", "eval_only", "tools"),
)
# The Trainer cannot see that these have changed since a checkpoint.
_DEFINE_THE_RUN = (
    *("model", "model_revision", "model_config", "config_overrides", "tokenizer", "special_tokens", "max_length"),
    *("separator", "chat_template", "split_seed", "lora_alpha", "lora_dropout", "lm_loss_weight", "choice_loss_weight"),
    *("base_model", "dtype", "load_in_4bit", "load_in_8bit", "attn_implementation"),
)


def check_arguments(task: Task, args: TrainingArguments) -> None:
    best, metrics = args.metric_for_best_model, ("loss", *task.metrics)
    if (best or "loss").removeprefix("eval_") not in metrics:
        raise SettingError(f"--metric-for-best-model is {best!r}. Use {', '.join(metrics[:-1])} or {metrics[-1]}.")
    if args.prediction_loss_only and (best or "loss").removeprefix("eval_") != "loss":
        raise SettingError(f"The best model is chosen by {best}, which needs predictions. Drop --prediction-loss-only.")
    if args.batch_eval_metrics or not args.eval_do_concat_batches:
        raise SettingError("Metrics need all predictions. Drop --batch-eval-metrics and --eval-do-concat-batches.")
    if not 0 <= args.seed < 2**32:
        raise SettingError(f"--seed is {args.seed}. Give a number from 0 to 4294967295.")
    if not 0 <= args.label_smoothing_factor < 1:
        raise SettingError(f"--label-smoothing-factor is {args.label_smoothing_factor}. Give a fraction below 1.")
    if args.do_predict:
        raise SettingError("The command writes no predictions. Drop --do-predict, and use transformers.pipeline.")
    if task.job.lora and args.push_to_hub and args.hub_strategy != "end":
        # The Trainer would copy adapters to where the merged model goes, and loading that would add them twice.
        raise SettingError("A LoRA run is pushed once, when its adapters are merged. Drop --hub-strategy.")
    if task.job.early_stopping_patience and args.eval_strategy == "no":
        raise SettingError("Early stopping needs evaluations. Give --eval-strategy epoch or steps.")
    if best and args.save_strategy == "no":
        warn("With --save-strategy no, the last model is kept and not the best.")


def check_adapter(settings: Settings, adapter: SavedAdapter, peft_task: str) -> None:
    """Refuse settings that a saved adapter cannot take on, and warn if its base was quantised in another way."""
    job, stored, name = settings.job, adapter.config, f"The adapter {adapter.folder}"
    merge_first = "make a model of it with `anychip merge`, and give that as --model"
    if stored.get("task_type") not in (None, peft_task):
        raise SettingError(f"{name} is for {stored['task_type']}. Change --task, or {merge_first}.")
    if adapter.base_settings and (bits := adapter.base_settings.bits) != job.bits:
        then, remedy = (f"a {bits}-bit", f"give --load-in-{bits}bit") if bits else ("an unquantised", "do not quantise")
        warn(f"{name} was trained on {then} base model. For the same scores, {remedy}.")
    if job.eval_only:
        return
    if not job.lora:
        raise SettingError(f"{name} is trained further as it is. Drop --no-lora, or {merge_first}.")
    for setting, key in {"lora_rank": "r", "lora_alpha": "lora_alpha", "lora_dropout": "lora_dropout"}.items():
        if setting in settings.given and settings[setting] != stored.get(key):
            raise SettingError(f"{name} has {flag(setting)} {stored.get(key)}. Drop that flag, or {merge_first}.")
    if job.lora_targets not in (None, ["all-linear"]):
        asked = {target.strip() for entry in job.lora_targets or () for target in entry.split(",")}
        if asked != set(stored.get("target_modules") or ()):
            raise SettingError(f"{name} adapts other layers than --lora-targets. Drop that flag, or {merge_first}.")


def check_evaluation(settings: Settings, args: TrainingArguments, data: Data) -> None:
    if data.eval is None and (args.eval_strategy != "no" or args.eval_on_start or settings["eval_only"]):
        raise SettingError(
            "Evaluation is asked for, but there is nothing to evaluate on. Give --eval-file or --eval-fraction."
        )


def compare_with_earlier(settings: Settings, record: Record, earlier: Record, *, repeating: bool) -> None:
    """Refuse a repeat on other data, unless that was asked for. Warn of other releases or another layout."""
    chosen = [given for name, given in settings.given.items() if name in _CHOOSE_THE_DATA or name.endswith("_column")]
    for part, now in record.data.items():
        then = earlier.data.get(part)
        if isinstance(then, dict) and then.get("fingerprint") != now["fingerprint"]:
            changed = f"The rows of {now['source']} are not those of the earlier run."
            if repeating and all(given.is_inherited for given in chosen):
                raise SettingError(f"{changed} Restore them or, to use them as they are, name them with a flag.")
            warn(changed)
    before, after = {**earlier.versions, **earlier.layout}, {**record.versions, **record.layout}
    if found := [
        f"{name} {after[name]}, not {before[name]}" for name in after if before.get(name, after[name]) != after[name]
    ]:
        warn(f"The result may differ from the earlier run's: this has {'; '.join(found)}.")


def compare_with_resumed(record: Record, resumed: Record) -> list[str]:
    """Warn of what this resume changes, and name all that it or an earlier one has changed."""
    now = record.to_dict()["settings"]
    changed = [name for name in _DEFINE_THE_RUN if resumed.settings.get(name, now[name]) != now[name]]
    for name in changed:
        then = resumed.settings[name]
        warn(f"The run is resumed with {flag(name)} {now[name]!r}, but had {then!r}.")
    datasets = [[each.data.get("train", {}).get(key) for key in ("rows", "fingerprint")] for each in (record, resumed)]
    return [*resumed.changed_on_resume, *changed, *["training rows"] * (datasets[0] != datasets[1])]


def check_repeatable(earlier: Record) -> None:
    if changed := ", ".join(earlier.changed_on_resume):
        warn(f"The result will differ from the earlier run's, which changed midway: {changed}.")


class Watcher(TrainerCallback):
    """Notes whether the run has taken a step."""

    stepped = False

    def on_step_end(self, *_: object, **__: object) -> None:
        self.stepped = True


@contextmanager
def explaining_set_up(watcher: Watcher) -> Iterator[None]:
    """Turn an error before the first step into ours: transformers and torch check most flags only on using them."""
    try:
        yield
    except Exception as error:
        if watcher.stepped or isinstance(error, AnychipError):
            raise
        remedy = remedy_for(error) or "Check the flag that this is about."
        raise SettingError(f"Training could not start. {describe(error)}\n{remedy}") from error
