"""Fine-tunes a text classifier on labelled rows from a file."""

import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, EvalPrediction, set_seed

from anychip.errors import DataError, SettingError, describe
from anychip.recipes.job import Job
from anychip.recipes.runs import ClearEarlierRun, check_output_folder, explaining_set_up
from anychip.recipes.tables import read_columns
from anychip.trainer import Trainer, TrainingArguments

Rows = list[tuple[str, str]]


def classify_text(job: Job, args: TrainingArguments) -> dict[str, float]:
    """Train, evaluate and save. Returns the metrics, which are also in the folder's `all_results.json`."""
    _check_settings(job, args)
    train_rows = _read(job, job.train_file)
    eval_rows = _read(job, job.eval_file) if job.eval_file else []
    labels = _label_names(job, train_rows, eval_rows)
    # Asking for the device chooses the backend, so a bad choice is refused before anything is downloaded.
    _ = args.device
    set_seed(args.seed)
    with args.main_process_first():
        tokenizer, model = _load(job.model, labels)
    train_set = _encode(train_rows, tokenizer, model, job.train_file)
    eval_set = _encode(eval_rows, tokenizer, model, job.eval_file) if job.eval_file else None
    with explaining_set_up() as watcher:
        trainer = Trainer(
            model=model,
            args=args,
            train_dataset=train_set,
            eval_dataset=eval_set,
            processing_class=tokenizer,
            compute_metrics=accuracy_and_f1,
            callbacks=[watcher, ClearEarlierRun()],
        )
        metrics = trainer.train().metrics
    trainer.save_model()
    if watcher.stepped:
        trainer.save_metrics("train", metrics)
        trainer.save_state()
    else:  # The run had finished already, and keeps its figures.
        metrics = {}
    if eval_rows:
        scores = trainer.evaluate()
        trainer.save_metrics("eval", scores)
        metrics = {**metrics, **scores}
    return metrics


def _check_settings(job: Job, args: Any) -> None:
    if job.eval_file is None and (args.eval_strategy != "no" or args.eval_on_start):
        raise SettingError("Evaluation is asked for, but there is nothing to evaluate on. Give --eval-file.")
    best = args.metric_for_best_model
    if (best or "loss").removeprefix("eval_") not in ("loss", "accuracy", "f1"):
        raise SettingError(f"--metric-for-best-model is {best!r}. Use loss, accuracy or f1.")
    if args.batch_eval_metrics or not args.eval_do_concat_batches:
        raise SettingError("F1 needs all predictions at once. Drop --batch-eval-metrics and --eval-do-concat-batches.")
    if job.text_column == job.label_column:
        raise SettingError(f"--text-column and --label-column are both {job.text_column!r}. Name two columns.")
    if not 0 <= args.seed < 2**32:
        raise SettingError(f"--seed is {args.seed}. Give a number from 0 to 4294967295.")
    check_output_folder(args)


def _read(job: Job, file: str) -> Rows:
    rows = read_columns(Path(file).expanduser(), (job.text_column, job.label_column))
    if not rows:
        raise DataError(f"{file} has no rows. Give a file with one row for each example.")
    return [(text, label.strip()) for text, label in rows]


def _label_names(job: Job, train_rows: Rows, eval_rows: Rows) -> list[str]:
    # Labels that are numbers keep their order: 2 comes before 10.
    names = sorted({label for _, label in train_rows}, key=lambda name: (len(name) if name.isdecimal() else 0, name))
    if len(names) < 2:
        raise DataError(
            f"The column {job.label_column!r} of {job.train_file} has only the label {names[0]!r}. "
            "A classifier needs two or more; check --label-column."
        )
    counts = Counter(label for _, label in train_rows)
    if len(train_rows) > 20 and (rare := [name for name in names if counts[name] == 1]):
        warnings.warn(
            f"{len(rare)} labels have one row in {job.train_file}, such as {rare[0]!r}. A slip?", stacklevel=2
        )
    if unseen := sorted({label for _, label in eval_rows} - set(names)):
        raise DataError(
            f"The column {job.label_column!r} of {job.eval_file} has the label {unseen[0]!r}, which "
            f"{job.train_file} lacks. Add training rows for it, or correct it."
        )
    return names


def _load(name: str, labels: list[str]) -> tuple[Any, Any]:
    try:
        model = AutoModelForSequenceClassification.from_pretrained(
            name,
            id2label=dict(enumerate(labels)),
            label2id={label: number for number, label in enumerate(labels)},
            problem_type="single_label_classification",
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            trust_remote_code=False,
        )
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # Each file in a model folder has a reader with errors of its own.
        raise SettingError(
            f"Cannot load the model {name!r} ({describe(error).splitlines()[0]}). "
            "Give --model a name on the Hugging Face Hub, or a folder with a saved model and tokenizer."
        ) from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise SettingError(f"The model {name!r} has no tokenizer. Save one beside it, with tokenizer.save_pretrained.")
    if tokenizer.pad_token is None:  # Language models have none.
        tokenizer.pad_token = tokenizer.eos_token
    if getattr(model.config, "pad_token_id", None) is None:
        model.config.pad_token_id = tokenizer.pad_token_id
    return tokenizer, model


def _encode(rows: Rows, tokenizer: Any, model: Any, file: str) -> list[dict[str, Any]]:
    positions = getattr(model.config, "max_position_embeddings", None) or 0
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if (unused := getattr(table, "padding_idx", None)) is not None:  # RoBERTa's positions begin after it.
        positions -= unused + 1
    limit = min(tokenizer.model_max_length, positions if positions > 0 else 2**20)
    encoded = tokenizer([text for text, _ in rows], truncation=True, max_length=limit)
    if cut := sum(len(ids) == limit for ids in encoded["input_ids"]):
        warnings.warn(f"{cut} of {len(rows)} texts in {file} reach the limit of {limit} tokens.", stacklevel=2)
    numbers = model.config.label2id
    return [
        {**{name: values[index] for name, values in encoded.items()}, "label": numbers[label]}
        for index, (_, label) in enumerate(rows)
    ]


def accuracy_and_f1(prediction: EvalPrediction) -> dict[str, float]:
    """F1 is the plain mean over the classes that occur or are predicted."""
    logits = prediction.predictions[0] if isinstance(prediction.predictions, tuple) else prediction.predictions
    guesses, truths = logits.argmax(-1), np.asarray(prediction.label_ids)
    hits, guessed, present = (
        np.bincount(values, minlength=logits.shape[-1]) for values in (truths[guesses == truths], guesses, truths)
    )
    seen = guessed + present > 0
    return {
        "accuracy": float(np.mean(guesses == truths)),
        "f1": float(np.mean(2 * hits[seen] / (guessed + present)[seen])),
    }
