"""Checks a source's rows once, and keeps them as a table."""

import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import datasets
import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from anychip.errors import DataError, warn
from anychip.recipes.data import cells, chat_cells
from anychip.recipes.data.cache import Batch, Cache, TableFacts
from anychip.recipes.data.cells import Column
from anychip.recipes.data.sources import RowSource

_ROWS_AT_ONCE = 1000
_CHARACTERS_AT_ONCE = 2**20
_TOTALS = ("total", "totals", "grand total", "sum")
_STORED_AS = {"number": pa.float64(), "texts": pa.list_(pa.string())}
_READERS: dict[str, Callable[[object], object]] = {
    "text": cells.as_text,
    "label": cells.as_label,
    "texts": cells.as_texts,
    "messages": chat_cells.as_chat,
    "prompt": chat_cells.as_prompt,
    "completion": chat_cells.as_completion,
    "tools": chat_cells.as_tools,
}


@dataclass(frozen=True)
class Examples:
    """A selection from a table, whose columns are named for their use, such as "text" and "label"."""

    name: str
    table: datasets.Dataset
    #: A hash of all the table's values, so files that differ only in how they were saved have the same.
    fingerprint: str
    continuous: bool
    kept: NDArray[np.bool_]

    def __len__(self) -> int:
        return int(self.kept.sum())

    def only(self, kept: NDArray[np.bool_]) -> "Examples":
        return dataclasses.replace(self, kept=kept)

    @property
    def key(self) -> list[object]:
        return [self.fingerprint, self.continuous, xxhash.xxh3_128_hexdigest(self.kept.tobytes())]

    def batches(self, *columns: str) -> Iterator[Batch]:
        """Yield the selected examples in these columns, or in all."""
        start = 0
        for batch in self.table.data.to_batches():
            kept, start = self.kept[start : start + len(batch)], start + len(batch)
            if kept.any():
                yield batch.select(list(columns) or batch.schema.names).filter(pa.array(kept)).to_pydict()


def read_examples(
    source: RowSource, columns: Mapping[str, Column], cache: Cache, decimal_mark: str | None = None
) -> Examples:
    schema = {use: _STORED_AS.get(column.kind, pa.string()) for use, column in columns.items()}
    key = ["rows", source.key(), list(columns.items()), decimal_mark]
    table, facts = cache.table(key, schema, partial(_batches, source, columns, decimal_mark))
    if facts["blank"]:
        warn(f"{facts['blank']} rows of {source.name} have no text, and are left out.")
    if "total" in facts:
        warn(f"{source.name}, {source.unit} {facts['total']}, looks like a total, but is used. If it is, remove it.")
    return Examples(source.name, table, facts["fingerprint"], source.continuous, np.ones(len(table), dtype=bool))


def joined(parts: list[Examples]) -> Examples:
    """Put the examples of several files one after another."""
    first, *others = parts
    if not others:
        return first
    if odd := next((part for part in others if part.continuous != first.continuous), None):
        raise DataError(f"Of {first.name} and {odd.name}, one is running text and one a table. Give one kind.")
    name = f"{first.name} and {others[0].name if len(others) == 1 else f'{len(others)} more files'}"
    table = datasets.concatenate_datasets([part.table for part in parts])
    fingerprint = xxhash.xxh3_128_hexdigest("".join(part.fingerprint for part in parts).encode())
    return Examples(name, table, fingerprint, first.continuous, np.ones(len(table), dtype=bool))


def _fingerprinted(row: list[object], optional: list[int]) -> list[object]:
    """Leave out the optional values only if the row has none, since their places say which is which."""
    if any(row[place] for place in optional):
        return row
    return [value for place, value in enumerate(row) if place not in optional]


def _batches(source: RowSource, columns: Mapping[str, Column], mark: str | None, facts: TableFacts) -> Iterator[Batch]:
    fingerprint, empty = xxhash.xxh3_128(), True
    optional = [place for place, column in enumerate(columns.values()) if column.is_optional]
    for rows in _in_batches(_checked(source, list(columns.values()), mark, facts)):
        read = [_fingerprinted(row, optional) for row in rows] if optional else rows
        fingerprint.update(f"{json.dumps(read, separators=(',', ':'))[1:-1]},".encode())
        empty = False
        yield dict(zip(columns, map(list, zip(*rows, strict=True)), strict=True))
    if empty:
        raise DataError(f"{source.name} has no rows. Give one row for each example.")
    facts["fingerprint"] = fingerprint.hexdigest()


def _checked(
    source: RowSource, columns: list[Column], mark: str | None, facts: TableFacts
) -> Iterator[tuple[list[object], int]]:
    """Yield each row's checked values, and their size in characters."""
    readers = [_reader(source, place, column, mark) for place, column in enumerate(columns)]
    for number, raw in source.rows():
        row: list[object] = []
        try:
            for read, value in zip(readers, raw, strict=True):
                row.append(read(value))
        except cells.UnusableValue as fault:
            if all(map(cells.is_blank, raw)):
                facts["blank"] += 1
                continue
            found, remedy = fault.args
            where = f"{source.name}, {source.unit} {number},"
            raise DataError(f"{where} has {found} in the column {columns[len(row)].name!r}. {remedy}") from None
        if (size := sum(len(str(value)) for value in row)) > cells.LONGEST_ROW:
            raise cells.too_long(f"{source.name}, {source.unit} {number},")
        # A spreadsheet's total lacks a class and is refused for that, but it would pass for a regression's example.
        if isinstance(row[-1], float) and str(row[0]).strip(" :").lower() in _TOTALS:
            facts["total"] = number
        yield row, size


def _reader(source: RowSource, place: int, column: Column, mark: str | None) -> Callable[[object], object]:
    if column.is_optional:
        return lambda value: "" if cells.is_blank(value) else _READERS[column.kind](value)
    if column.kind != "number":
        return _READERS[column.kind]
    mark = mark or cells.find_decimal_mark(raw[place] for _, raw in source.rows())
    return partial(cells.as_number, mark=mark, points_are_decimal=source.points_are_decimal)


def _in_batches(rows: Iterator[tuple[list[object], int]]) -> Iterator[list[list[object]]]:
    """Group rows into batches, bounded in characters too, since a tokenizer needs many times a batch's size."""
    batch, total = [], 0
    for row, size in rows:
        batch.append(row)
        total += size
        if len(batch) == _ROWS_AT_ONCE or total > _CHARACTERS_AT_ONCE:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch
