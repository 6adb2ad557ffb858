"""Reads columns of text from a data file. Every value stays as it was written: `NA` and `007` are text."""

import codecs
import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from anychip.errors import DataError, suggestion

#: Where a row is, for error messages, and its values by column.
Row = tuple[str, dict[str, Any]]

_DELIMITERS = (",", "\t", ";", "|")
_LONGEST_FIELD = 2**24


def read_columns(path: Path, columns: Sequence[str]) -> list[tuple[str, ...]]:
    readers = {".csv": _delimited, ".tsv": _delimited, ".json": _json, ".jsonl": _json, ".ndjson": _json}
    if path.suffix.lower() not in readers:
        raise DataError(f"Cannot tell the format of {path} from its name. Use one of: {', '.join(readers)}.")
    rows = readers[path.suffix.lower()](path, _read_text(path), columns)
    return [tuple(_value(where, row, column) for column in columns) for where, row in rows]


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise DataError(f"{path}, line {line}, is not UTF-8. Save the file as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _simplified(name: str) -> str:
    return name.strip().casefold()


def _find(column: str, names: Sequence[str], where: str) -> str:
    """The name that a column has in the file, where case and outer spaces may differ."""
    matches = [n for n in names if n == column] or [n for n in names if _simplified(n) == _simplified(column)]
    if len(matches) > 1:
        raise DataError(f"{where} has the column {column!r} {len(matches)} times. Rename all but one.")
    if not matches:
        raise DataError(
            f"{where} has no column {column!r}.{suggestion(column, names)} "
            f"Its columns are: {', '.join(map(repr, names))}."
        )
    return matches[0]


def _value(where: str, row: dict[str, Any], column: str) -> str:
    value = row[column] if column in row else row[_find(column, list(row), where)]
    if isinstance(value, bool):
        return json.dumps(value)
    if not isinstance(value, str) or not value.strip():
        found = "nothing" if value is None or isinstance(value, str) else f"a {type(value).__name__}"
        raise DataError(f"{where} has {found} in the column {column!r}. Give it a value, or remove the row.")
    if re.search("[\ud800-\udfff]", value):
        raise DataError(f"{where} has half of a Unicode pair in the column {column!r}. Remove the broken \\u escape.")
    return value


def _quotes_are_text(text: str) -> bool:
    """Most tab-separated files do not quote. In one that does, a quoted value ends with its quote."""
    lines = [line.split("\t") for line in text.split("\n") if line.strip()]
    unclosed = any(cell.startswith('"') and not cell.endswith('"') for cells in lines for cell in cells)
    return unclosed and len(set(map(len, lines))) == 1


def _delimited(path: Path, text: str, columns: Sequence[str]) -> Iterator[Row]:
    first_line = text.lstrip().partition("\n")[0]

    def fit(delimiter: str) -> tuple[int, int]:
        names = [_simplified(name).strip('"') for name in first_line.split(delimiter)]
        return sum(_simplified(column) in names for column in columns), len(names)

    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_FIELD))
    delimiter = max(_DELIMITERS, key=fit)
    quote = None if delimiter == "\t" and _quotes_are_text(text) else '"'
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, quotechar=quote, strict=True, skipinitialspace=True)
    header: list[str] = []
    try:
        for cells in reader:
            where = f"{path}, line {reader.line_num},"
            if not "".join(cells).strip():
                continue
            if not header:
                header = cells
                places = {column: header.index(_find(column, header, str(path))) for column in columns}
            elif len(cells) <= max(places.values()) or "".join(cells[len(header) :]).strip():
                raise DataError(
                    f"{where} has {len(cells)} values for {len(header)} columns. "
                    f"Put double quotes around a text that contains {reader.dialect.delimiter!r}."
                )
            else:
                yield where, {column: cells[place] for column, place in places.items()}
    except csv.Error as error:
        raise DataError(
            f"{path}, line {reader.line_num}, is malformed: {error}. Put double quotes around a text that "
            "contains one, and double those inside it."
        ) from error


def _json(path: Path, text: str, columns: Sequence[str]) -> Iterator[Row]:
    if text.lstrip().startswith("["):
        records = [(f"{path}, row {number},", row) for number, row in enumerate(_parse(path, text, 1), start=1)]
    else:
        lines = [(number, line) for number, line in enumerate(text.split("\n"), start=1) if line.strip()]
        records = [(f"{path}, line {number},", _parse(path, line, number)) for number, line in lines]
    for where, row in records:
        if not isinstance(row, dict):
            raise DataError(f"{where} is not an object. Give each row as {{{columns[0]!r}: ...}}.")
        yield where, row


def _parse(path: Path, text: str, first_line: int) -> Any:
    try:
        return json.loads(text, parse_int=str, parse_float=lambda number: re.sub(r"\.0+$", "", number))
    except json.JSONDecodeError as error:
        raise DataError(
            f"{path}, line {first_line + error.lineno - 1}, is not valid JSON: {error.msg}. "
            "Give a list of objects, or one object on each line."
        ) from error
