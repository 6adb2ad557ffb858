"""Turns bad data into an error that names the column and the value, before a tensor operation meets it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from transformers.trainer_utils import RemoveColumnsCollator

from anychip.batching.step_layout import StepLayout, chunks
from anychip.batching.steps import Collate, Example, is_stored, length
from anychip.batching.tensors import IGNORED, Batch
from anychip.errors import DataError

_CLASSIFIERS = tuple(f"For{kind}Classification" for kind in ("Sequence", "Token", "Image", "Audio", "Video"))
_PADDING_COLLATORS = (
    transformers.DefaultDataCollator,
    transformers.DataCollatorWithPadding,
    transformers.DataCollatorForTokenClassification,
    transformers.DataCollatorForSeq2Seq,
)
_EXAMPLES_AT_ONCE = 256


def require_examples(dataset: object, which: str) -> None:
    if isinstance(dataset, dict):
        for name, each in dataset.items():
            require_examples(each, f"{which} {name!r}")
    # A stream may be one rank's part, so only reading it tells.
    if length(dataset) == 0 and not isinstance(dataset, torch.utils.data.IterableDataset):
        raise empty(which)


def empty(which: str) -> DataError:
    return DataError(f"The {which} is empty. Check the files, filters and splits that it came from.")


def no_steps(layout: StepLayout) -> DataError:
    if not layout.drop_last:
        return empty("training set")
    return DataError(
        f"The training set has fewer examples than one step of {layout.step_size}, and dataloader_drop_last "
        "drops them. Turn that off, or use a smaller batch."
    )


def nothing_labelled() -> DataError:
    return DataError(
        f"Every label in the training set is {IGNORED}, which means 'ignore', so there is nothing to learn. "
        "Check the masking of prompts, and that truncation leaves some of each answer."
    )


@dataclass(frozen=True)
class LabelCheck:
    columns: tuple[str, ...]
    #: The number of classes, where the model's own loss takes one class for each example or token.
    classes: int | None
    #: Whether an example has one label. Several floats for an example are a multi-label target.
    per_example: bool

    @classmethod
    def for_model(cls, model: torch.nn.Module, label_names: Sequence[str], stock_loss: bool) -> "LabelCheck":
        config = getattr(model, "config", None)
        name = type(model).__name__
        classes = getattr(config, "num_labels", 1)
        single = getattr(config, "problem_type", None) in (None, "single_label_classification")
        classifies = stock_loss and name.endswith(_CLASSIFIERS) and single and classes > 1
        columns = tuple(dict.fromkeys(("label", "label_ids", "labels", *label_names)))
        return cls(columns, classes if classifies else None, not name.endswith("ForTokenClassification"))

    def check(self, column: str, labels: Batch) -> bool:
        """Check the labels of some examples. Returns whether any of them counts."""
        listed = labels.tolist() if isinstance(labels, torch.Tensor) and labels.ndim == 1 and len(labels) else labels
        if self.classes and isinstance(listed, list) and all(type(n) is int and 0 <= n < self.classes for n in listed):
            return True
        if isinstance(labels, torch.Tensor):
            values, several = labels.flatten(), labels.ndim > 1 and labels.shape[1] > 1
        else:
            examples = [example.tolist() if hasattr(example, "tolist") else example for example in labels]
            flat = [value for example in examples for value in (example if isinstance(example, list) else [example])]
            for value in flat:
                if value is None:
                    raise DataError(
                        f"The column {column!r} has an example without a value. Label it, or filter it out."
                    )
                if isinstance(value, str):
                    raise DataError(
                        f"The column {column!r} holds the text {value!r}, where the model needs a number. Number "
                        "the classes from 0, as dataset.class_encode_column() does."
                    )
            numbers = [value for value in flat if isinstance(value, int | float)]
            values, several = torch.from_numpy(np.array(numbers)), len(flat) > len(labels)
        counted = values[values != IGNORED]
        if self.classes is not None and len(counted) and not (several and self.per_example):
            self._check_classes(column, counted, self.classes)
        return len(counted) > 0 or len(values) == 0

    @staticmethod
    def _check_classes(column: str, values: torch.Tensor, classes: int) -> None:
        if values.is_floating_point():
            example = torch.cat([values[values != values.round()], values])[0].item()
            raise DataError(
                f"The column {column!r} holds the float {example}, but the model has {classes} classes. Make the "
                "labels integers or, for regression, load the model with num_labels=1."
            )
        if len(outside := values[(values < 0) | (values >= classes)]):
            raise DataError(
                f"The column {column!r} holds the label {outside[0].item()}, but the model has {classes} classes, "
                f"0 to {classes - 1}. Number the labels from 0, or load the model with a larger num_labels."
            )

    def check_examples(self, examples: Sequence[Example]) -> None:
        for column, labels in self._columns_of(examples):
            self.check(column, labels)

    def check_set(self, dataset: object, collator: object) -> bool:
        """Checks every example's labels, where that loads and transforms nothing. False if all are ignored."""
        if not only_pads(collator):
            return True
        labelled = None
        for column, labels in self._cheap_columns(dataset):
            labelled = self.check(column, labels) or bool(labelled)
            if labelled and self.classes is None:
                break  # No later example of a long text set could fail.
        return labelled is not False

    def _columns_of(self, examples: Sequence[Example]) -> Iterator[tuple[str, list[object]]]:
        present = set().union(*examples) if isinstance(examples[0], Mapping) else set()
        for column in filter(present.__contains__, self.columns):
            labels = [example.get(column) for example in examples]
            if any(label is not None for label in labels):
                yield column, labels

    def _cheap_columns(self, dataset: Any) -> Iterator[tuple[str, list[object]]]:
        """Those of a list, or of a `datasets.Dataset` without a transform, some examples at a time."""
        if isinstance(dataset, list):
            for examples in chunks(dataset, _EXAMPLES_AT_ONCE):
                yield from self._columns_of(examples)
        elif hasattr(dataset, "select_columns") and is_stored(dataset):
            columns = [column for column in self.columns if column in dataset.column_names]
            for table in dataset.select_columns(columns).with_format(None).iter(_EXAMPLES_AT_ONCE) if columns else ():
                yield from table.items()


def only_pads(collator: object) -> bool:
    """Whether a collator only pads and stacks its examples. Any other may make labels or draw random numbers."""
    collator = collator.data_collator if type(collator) is RemoveColumnsCollator else collator
    return collator is transformers.default_data_collator or type(collator) in _PADDING_COLLATORS


@dataclass(frozen=True)
class CheckedCollator:
    collate: Collate
    labels: LabelCheck

    def __call__(self, examples: list[Example]) -> Batch:
        checks_examples = only_pads(self.collate)
        if checks_examples:
            self.labels.check_examples(examples if self.labels.classes else examples[:1])
        batch = self.collate(examples)
        if self.labels.classes and not checks_examples and isinstance(batch, Mapping) and "labels" in batch:
            self.labels.check("labels", batch["labels"])
        return batch
