"""Opens a source of rows: a file, a folder that `datasets` saved, or the Hub."""

import json
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from anychip.errors import DataError, describe, suggestion
from anychip.recipes.data.cells import Column, Row, find_column
from anychip.recipes.data.delimited import delimited_rows, find_header, text_rows
from anychip.recipes.data.json_rows import json_rows
from anychip.recipes.decoding import chunks_of, find_encoding
from anychip.recipes.remedies import remedy_for

_FORMATS = {
    **dict.fromkeys((".csv", ".tsv"), "delimited"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
    ".parquet": "parquet",
}
_ROWS_AT_ONCE = 1000


@dataclass(frozen=True)
class RowSource:
    name: str
    #: Gives what changes when the contents do.
    key: Callable[[], object]
    rows: Callable[[], Iterator[Row]]
    #: What a row's number counts.
    unit: str = "line"
    #: The rows are the lines of one text.
    continuous: bool = False
    #: Spreadsheets that write semicolons also write 1.234 for a thousand and more.
    points_are_decimal: bool = True


def _hash_of(files: Iterable[Path]) -> str:
    found = xxhash.xxh3_128()
    for file in files:
        for chunk in chunks_of(file):
            found.update(chunk)
    return found.hexdigest()


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_text_file(name: str) -> bool:
    return _FORMATS.get(_suffix(Path(name))) == "text"


def file_source(path: Path, columns: Sequence[Column], declared_encoding: str | None) -> RowSource:
    suffix = _suffix(path)
    if suffix not in _FORMATS and path.exists():
        raise DataError(f"Cannot tell the format of {path} from its name. Use one of: {', '.join(_FORMATS)}.")
    if not path.is_file():
        next(chunks_of(path))  # It says why the path cannot be read.
    if _FORMATS[suffix] == "parquet":
        return RowSource(str(path), partial(_hash_of, [path]), partial(_parquet_rows, path, columns), "row")
    remedy = "Save the file as UTF-8, or name its encoding with --encoding."
    encoding = find_encoding(path, declared_encoding, remedy)

    def key() -> object:
        return [_hash_of([path]), suffix, encoding]

    if _FORMATS[suffix] == "json":
        return RowSource(str(path), key, partial(json_rows, path, encoding, columns))
    if _FORMATS[suffix] == "text" and len(columns) == 1:
        return RowSource(str(path), key, partial(text_rows, path, encoding), continuous=True)
    # A spreadsheet saves a table as .txt too.
    header = find_header(path, encoding, columns)
    rows = partial(delimited_rows, path, encoding, columns, header)
    return RowSource(str(path), key, rows, points_are_decimal=header is None or header.delimiter != ";")


def _parquet_rows(path: Path, columns: Sequence[Column]) -> Iterator[Row]:
    try:
        with pq.ParquetFile(path) as file:
            names = [find_column(column, file.schema_arrow.names, str(path)) for column in columns]
            present = list(dict.fromkeys(filter(None, names)))
            described = b"huggingface" in (file.schema_arrow.metadata or {})
            features = datasets.Features.from_arrow_schema(file.schema_arrow) if described else datasets.Features()
            yield from _arrow_rows(file.iter_batches(_ROWS_AT_ONCE, columns=present), names, features)
    except (pa.ArrowException, OSError, json.JSONDecodeError) as error:
        raise DataError(f"{path} is not a complete Parquet file ({describe(error)}). Save it again.") from error


def _arrow_rows(
    batches: Iterator[pa.RecordBatch | pa.Table], names: list[str | None], features: datasets.Features
) -> Iterator[Row]:
    number = 1
    for batch in batches:
        columns = [[None] * len(batch) if name is None else _values(batch[name], name, features) for name in names]
        yield from enumerate(map(list, zip(*columns, strict=True)), start=number)
        number += len(batch)


def _values(column: pa.Array | pa.ChunkedArray, name: str, features: datasets.Features) -> list[Any]:
    values: list[Any] = column.to_pylist()
    if isinstance(features.get(name), datasets.ClassLabel):
        return list(map(dict(enumerate(features[name].names)).get, values))  # Test splits hide their labels as -1.
    if pa.types.is_nested(column.type):
        values = list(map(_without_nulls, values))
        # `datasets` stores objects of differing shapes as JSON text.
        return features.decode_column(values, name) if name in features else values
    return values


def _without_nulls(value: object) -> object:
    """A table gives each object the keys of all the others in its column, and fills them with nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def open_splits(name: str, config: str | None) -> dict[str | None, datasets.Dataset]:
    """Load the splits of a saved folder, or of a data set on the Hub. A lone table is the split `None`."""
    path = Path(name).expanduser()
    local = path.exists() or path.is_absolute() or name.startswith(".") or path.suffix.lower() in _FORMATS
    if local and not any((path / marker).is_file() for marker in ("state.json", "dataset_dict.json")):
        raise DataError(f"{name} is not a folder that `save_to_disk` wrote. Give a single file with --train-file.")
    try:
        found = datasets.load_from_disk(str(path)) if local else datasets.load_dataset(name, config)
    except Exception as error:  # The Hub, the network and each format have errors of their own.
        remedy = remedy_for(error) or ("Save it again." if local else "Check its name, and --dataset-config.")
        raise DataError(f"Cannot load the data set {name!r} ({describe(error)}). {remedy}") from error
    return {None: found} if isinstance(found, datasets.Dataset) else dict(found)


def split_source(
    name: str, splits: dict[str | None, datasets.Dataset], split: str, columns: Sequence[Column]
) -> RowSource:
    if split not in splits and None not in splits:
        choices = list(map(str, splits))
        raise DataError(f"{name} has no split {split!r}.{suggestion(split, choices)} Its splits are: {choices}.")
    table, shown = (splits[None], name) if None in splits else (splits[split], f"{name}, split {split}")
    names = [find_column(column, table.column_names, shown) for column in columns]
    chosen = table.select_columns(list(dict.fromkeys(filter(None, names)))).with_format("arrow")
    files = [Path(file["filename"]) for file in table.cache_files]

    def key() -> object:
        # A table without files has nothing to know it by.
        return [_hash_of(files) if files else uuid.uuid4().hex, repr(chosen.features), len(table)]

    return RowSource(shown, key, lambda: _arrow_rows(chosen.iter(_ROWS_AT_ONCE), names, table.features), "row")
