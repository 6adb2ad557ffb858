"""Trains a model to map a text, or a pair of texts, to a class or a number."""

import re
from collections.abc import Iterator
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from transformers import AutoModelForSequenceClassification, EvalPrediction, PretrainedConfig, TrainingArguments

from anychip.errors import DataError, SettingError, suggestion, warn
from anychip.recipes.data.cache import Batch, Cache, TableFacts
from anychip.recipes.data.cells import Column, simplified
from anychip.recipes.data.splits import Data
from anychip.recipes.data.tables import Examples
from anychip.recipes.models import LoadedModel, ModelRequest, load_config, load_model, longest_input, set_labels
from anychip.recipes.settings.job import Job
from anychip.recipes.tasks.base import TOKENS, Task, tokenized


class TextClassification(Task):
    peft_task = "SEQ_CLS"

    def __init__(self, job: Job, args: TrainingArguments) -> None:
        super().__init__(job, args)
        if job.regression and args.label_smoothing_factor:
            raise SettingError("Label smoothing is for classes. Drop --label-smoothing-factor or --regression.")
        self.metrics = ("mse", "mae", "pearson", "spearman") if job.regression else ("accuracy", "f1")

    @property
    def columns(self) -> dict[str, Column]:
        job = self.job
        return {
            "text": Column(job.text_column),
            **({"text_pair": Column(job.text_pair_column)} if job.text_pair_column else {}),
            "label": Column(job.label_column, "number" if job.regression else "label"),
        }

    @property
    def reading(self) -> str:
        return f"read as texts with a {'number' if self.job.regression else 'class'}"

    def load(self, data: Data, request: ModelRequest) -> LoadedModel:
        config = load_config(self.job, request.adapter)
        names = [self.job.label_column] if self.job.regression else self._label_names(data, config)
        set_labels(config, names, "regression" if self.job.regression else "single_label_classification")
        loaded = load_model(request, AutoModelForSequenceClassification, config)
        # Padding on the left would move an example's positions with the batch that it is in. Only XLNet needs it there.
        loaded.tokenizer.padding_side = "left" if getattr(config, "summary_type", None) == "last" else "right"
        return loaded

    def _label_names(self, data: Data, config: PretrainedConfig) -> list[str]:
        """Return the classes. A model that has been trained on these labels keeps its order of them."""
        models = [name for _, name in sorted((config.id2label or {}).items())]
        if self.job.eval_only or data.train is None:
            names, lacking = models, f"the model lacks (it has {', '.join(map(repr, models[:10]))})"
        else:
            names, lacking = self._found_labels(data.train), f"{data.train.name} lacks"
        if data.eval is not None and (unseen := sorted(_label_counts(data.eval).keys() - set(names))):
            raise DataError(
                f"The column {self.job.label_column!r} of {data.eval.name} has the label {unseen[0]!r}, which "
                f"{lacking}.{suggestion(unseen[0], names)} Add training examples for it, or correct it."
            )
        return models if sorted(models) == sorted(names) else names

    def _found_labels(self, examples: Examples) -> list[str]:
        counts = _label_counts(examples)
        # Labels that are numbers keep their order: 2 comes before 10.
        names = sorted(counts, key=lambda name: (len(name) if name.isdecimal() else 0, name))
        where = f"The column {self.job.label_column!r} of {examples.name}"
        if len(names) < 2:
            raise DataError(
                f"{where} has only the label {names[0]!r}. A classifier needs two or more; check --label-column."
            )
        spellings: dict[str, str] = {}
        words = filter(lambda name: name[0].isalpha(), names)  # -1 and 1 are two labels.
        if twin := next((name for name in words if spellings.setdefault(simplified(name), name) != name), None):
            warn(f"{where} has both {spellings[simplified(twin)]!r} and {twin!r}. A slip?")
        if sum(bool(re.fullmatch(r"-?\d*[.,]\d+", name)) for name in names) * 2 > len(names):
            warn(f"{where} has fractions, which are taken as classes. Or give --regression.")
        elif len(examples) > 20 and (rare := [name for name in names if counts[name] == 1]):
            warn(f"{where} has {len(rare)} labels with one example, such as {rare[0]!r}. A slip?")
        return names

    def encode(self, examples: Examples, loaded: LoadedModel, cache: Cache) -> datasets.Dataset:
        tokenizer, limit = loaded.tokenizer, longest_input(self.job, loaded)
        numbers = None if self.job.regression else loaded.model.config.label2id
        if limit <= (own := tokenizer.num_special_tokens_to_add(pair="text_pair" in self.columns)):
            raise SettingError(f"--max-length is {limit}, and the model's own tokens take {own}. Give more.")
        inputs = ["input_ids", *({"token_type_ids"} & set(tokenizer.model_input_names))]

        def make(facts: TableFacts) -> Iterator[Batch]:
            for batch in examples.batches(*self.columns):
                texts = [batch[use] for use in self.columns if use != "label"]
                encoded = tokenizer(*texts, truncation=True, max_length=limit, return_attention_mask=False)
                if full := [place for place, ids in enumerate(encoded["input_ids"]) if len(ids) == limit]:
                    again = tokenizer(*([side[place] for place in full] for side in texts), verbose=False)
                    facts["cut"] += sum(len(ids) > limit for ids in again["input_ids"])
                labels = batch["label"] if numbers is None else [numbers[name] for name in batch["label"]]
                yield {**{name: encoded[name] for name in inputs}, "label": labels}

        schema = {**dict.fromkeys(inputs, TOKENS), "label": pa.float32() if numbers is None else pa.int64()}
        return tokenized(examples, tokenizer, limit, cache, [list(self.columns), numbers], schema, make)

    def trainer_keywords(self, loaded: LoadedModel) -> dict[str, Any]:
        return {"compute_metrics": errors_and_correlations if self.job.regression else accuracy_and_f1}


def _label_counts(examples: Examples) -> dict[str, int]:
    """Count labels in the complete file, so that a cap or a split never changes the classes."""
    labels = examples.table.data.column("label")
    return {entry["values"]: entry["counts"] for entry in labels.value_counts().to_pylist()}


def _outputs(prediction: EvalPrediction) -> NDArray[np.float32]:
    return prediction.predictions[0] if isinstance(prediction.predictions, tuple) else prediction.predictions


def accuracy_and_f1(prediction: EvalPrediction) -> dict[str, float]:
    """Return accuracy and F1, which is the plain mean over the classes that occur or are predicted."""
    logits = _outputs(prediction)
    guesses, truths = logits.argmax(-1), np.asarray(prediction.label_ids)
    hits, guessed, present = (
        np.bincount(values, minlength=logits.shape[-1]) for values in (truths[guesses == truths], guesses, truths)
    )
    seen = guessed + present > 0
    return {
        "accuracy": float(np.mean(guesses == truths)),
        "f1": float(np.mean(2 * hits[seen] / (guessed + present)[seen])),
    }


def errors_and_correlations(prediction: EvalPrediction) -> dict[str, float]:
    guesses, truths = (np.asarray(v, dtype=np.float64).ravel() for v in (_outputs(prediction), prediction.label_ids))
    return {
        "mse": float(np.mean((guesses - truths) ** 2)),
        "mae": float(np.mean(np.abs(guesses - truths))),
        "pearson": _correlation(guesses, truths),
        "spearman": _correlation(_ranks(guesses), _ranks(truths)),
    }


def _correlation(first: NDArray[np.float64], second: NDArray[np.float64]) -> float:
    """Return Pearson's correlation, or 0 where one side never varies."""
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else 0.0


def _ranks(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Rank the values, giving equal ones the mean of their ranks."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((np.cumsum(counts) - (counts - 1) / 2)[places])
