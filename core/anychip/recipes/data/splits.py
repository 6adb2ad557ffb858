"""Decides which examples are trained on and which are evaluated on."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from anychip.errors import DataError, SettingError, warn
from anychip.recipes.data.cache import Cache
from anychip.recipes.data.cells import Column, is_blank
from anychip.recipes.data.sources import RowSource, file_source, is_text_file, open_splits, split_source
from anychip.recipes.data.tables import Examples, joined, read_examples
from anychip.recipes.settings.job import Job, flag

_EVALUATION_SPLITS = ("validation", "valid", "dev", "eval")
_USUAL_FRACTION = 0.1
_ROWS_SEARCHED = 100
_INPUTS = ("text", "text_pair", "prompt", "messages", "instruction", "input")


@dataclass(frozen=True)
class Data:
    """The examples to train on and those to evaluate on."""

    train: Examples | None
    eval: Examples | None

    @property
    def is_held_out(self) -> bool:
        return self.train is not None and self.eval is not None and self.train.table is self.eval.table

    def parts(self) -> dict[str, Examples]:
        return {name: part for name, part in {"train": self.train, "eval": self.eval}.items() if part is not None}


def load_data(job: Job, columns: Mapping[str, Column], cache: Cache) -> Data:
    _require_distinct(columns)
    held_out = None
    if (source := _evaluation_source(job, list(columns.values()))) is not None:
        held_out = read_examples(source, columns, cache, job.decimal_mark)
    train = None
    if (names := _training_names(job)) and not (job.eval_only and held_out is not None):
        if job.group_column and held_out is None:
            columns = {**columns, "group": Column(job.group_column, "label")}
        sources = (_training_source(job, name, list(columns.values())) for name in names)
        train = joined([read_examples(source, columns, cache, job.decimal_mark) for source in sources])
        if held_out is None and job.eval_fraction != 0:
            train, held_out = _hold_out(job, train, by_label=columns.get("label") == Column(job.label_column, "label"))
    return Data(_capped(train, job, "max_train_rows"), _capped(held_out, job, "max_eval_rows"))


def first_row(job: Job, names: Iterable[str]) -> dict[str, object]:
    """Return the values that the data's first row has in any of these columns. A text file has none."""
    if is_text_file((job.eval_only and job.eval_file) or _training_names(job)[0]):
        return {}
    columns = [Column(name, is_optional=True) for name in names]
    source = _evaluation_source(job, columns) if job.eval_only else None
    source = source or _training_source(job, _training_names(job)[0], columns)
    rows = (values for _, values in islice(source.rows(), _ROWS_SEARCHED) if not all(map(is_blank, values)))
    return {column.name: value for column, value in zip(columns, next(rows, []), strict=False) if value is not None}


def _training_names(job: Job) -> list[str]:
    return [job.dataset] if job.dataset else job.train_files


def _require_distinct(columns: Mapping[str, Column]) -> None:
    uses: dict[str, str] = {}
    for use, column in columns.items():
        if (other := uses.setdefault(column.name, use)) != use:
            raise SettingError(f"The {other} and the {use} are both the column {column.name!r}. Name two columns.")


def _training_source(job: Job, name: str, columns: list[Column]) -> RowSource:
    if not job.dataset and not Path(name).expanduser().is_dir():
        return file_source(Path(name).expanduser(), columns, job.encoding)
    return split_source(name, open_splits(name, job.dataset_config), job.train_split, columns)


def _evaluation_source(job: Job, columns: list[Column]) -> RowSource | None:
    if job.eval_file and not Path(job.eval_file).is_dir():
        return file_source(Path(job.eval_file).expanduser(), columns, job.encoding)
    name = job.eval_file or _training_names(job)[0]
    splits = open_splits(name, job.dataset_config) if job.dataset or Path(name).is_dir() else {}
    if job.eval_split and not any(splits):
        raise SettingError(f"--eval-split is {job.eval_split!r}, but {name} has no splits. Give --eval-file.")
    usual = _EVALUATION_SPLITS if job.eval_fraction is None else ()
    split = job.eval_split or next((split for split in usual if split in splits), None)
    return split_source(name, splits, split or "validation", columns) if split or job.eval_file else None


def _hold_out(job: Job, examples: Examples, *, by_label: bool) -> tuple[Examples, Examples | None]:
    count = len(examples)
    wanted = min(max(1, round((job.eval_fraction or _USUAL_FRACTION) * count)), count - 1)
    if examples.continuous:  # Lines from here and there would break up both texts.
        chosen = np.arange(count) >= count - wanted
    else:
        uses = ["group"] if job.group_column else [use for use in _INPUTS if use in examples.table.column_names]
        labels = _hashes(examples, ["label"], 0) if by_label else np.zeros(count, dtype=np.uint64)
        chosen = _choose_groups(_hashes(examples, uses, job.split_seed), labels, wanted)
    if chosen.sum() > 2 * wanted + 1:
        held = f"{chosen.sum()} of {count} examples of {examples.name} are held out"
        warn(f"{held}, not {wanted}, since no smaller group can be. --eval-file gives others.")
    if chosen.any():
        return examples.only(~chosen), examples.only(chosen)
    message = f"{examples.name} has too few different examples to hold any out"
    if job.eval_only:
        raise DataError(f"{message}. Give it as --eval-file.")
    warn(f"{message}, so nothing is evaluated.")
    return examples, None


def _hashes(examples: Examples, uses: list[str], seed: int) -> NDArray[np.uint64]:
    joined = ("\0".join(row) for batch in examples.batches(*uses) for row in zip(*batch.values(), strict=True))
    return np.fromiter((xxhash.xxh3_64_intdigest(text.encode(), seed) for text in joined), np.uint64, len(examples))


def _choose_groups(groups: NDArray[np.uint64], labels: NDArray[np.uint64], wanted: int) -> NDArray[np.bool_]:
    """Choose complete groups in the order of their hashes: the same fraction of each label, and never all of one."""
    _, first_member, group_of, sizes = np.unique(groups, return_index=True, return_inverse=True, return_counts=True)
    by_label = np.argsort(labels[first_member], kind="stable")
    _, starts, lengths = np.unique(labels[first_member][by_label], return_index=True, return_counts=True)
    # How far through its label's groups each group stands.
    progress = np.empty(len(sizes))
    progress[by_label] = (np.arange(len(sizes)) - np.repeat(starts, lengths) + 0.5) / np.repeat(lengths, lengths)
    progress[by_label[starts + lengths - 1]] = np.inf
    order = np.argsort(progress, kind="stable")[: len(sizes) - len(starts)]
    order = order[sizes[order] <= max(wanted, sizes[order].min(initial=len(groups)))]
    before = np.cumsum(sizes[order]) - sizes[order]
    return np.isin(group_of, order[before < wanted])


def _capped(examples: Examples | None, job: Job, setting: str) -> Examples | None:
    """Keep no more examples than the setting allows. They are a sample, since files are often sorted by label."""
    cap = getattr(job, setting)
    if examples is None or cap is None or len(examples) <= cap:
        return examples
    warn(f"{flag(setting)} leaves out {len(examples) - cap} of {len(examples)} examples of {examples.name}.")
    places = np.flatnonzero(examples.kept)
    kept = np.zeros_like(examples.kept)
    # Unlike numpy's newer generators, this one gives the same numbers in every release.
    kept[(places if examples.continuous else np.random.RandomState(job.split_seed).permutation(places))[:cap]] = True
    return examples.only(kept)
