"""Reads CSV, TSV and plain text, a row at a time."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from anychip.errors import DataError
from anychip.recipes.data.cells import LONGEST_ROW, Column, Row, find_column, simplified, too_long
from anychip.recipes.decoding import open_text

_DELIMITERS = (",", "\t", ";", "|")
_LINES_SEARCHED_FOR_HEADER = 100
_COMPLETE_QUOTED_VALUE = re.compile(r'"[^"]*(""[^"]*)*"')


def lines_of(path: Path, encoding: str) -> Iterator[str]:
    with open_text(path, encoding) as file:
        for number, line in enumerate(iter(lambda: file.readline(LONGEST_ROW + 2), ""), start=1):
            if len(line) > LONGEST_ROW + 1:
                raise too_long(f"{path}, line {number},")
            # Files that were joined have byte-order marks inside, and DOS ends a file with Ctrl-Z.
            yield line.lstrip("\ufeff").rstrip("\x1a")


def text_rows(path: Path, encoding: str) -> Iterator[Row]:
    """Yield each line that has text, after the empty lines that part it from the last paragraph."""
    last = None
    for number, line in enumerate(lines_of(path, encoding), start=1):
        if line.strip():
            yield number, ["\n" * (number - last - 1 if last else 0) + line.removesuffix("\n")]
            last = number


@dataclass(frozen=True)
class CsvHeader:
    line: int
    delimiter: str
    names: list[str]
    #: A space after each delimiter, as people type it, belongs to no value.
    spaced: bool


def find_header(path: Path, encoding: str, columns: Sequence[Column]) -> CsvHeader | None:
    """Find the first line that names all the columns, or else the likeliest. Titles may stand above it."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW + 1))
    wanted = {simplified(column.name) for column in [each for each in columns if not each.is_optional] or columns}
    delimiters = sorted(_DELIMITERS, key=lambda mark: mark != "\t") if ".tsv" in path.name.lower() else _DELIMITERS
    lines = ((number, line) for number, line in enumerate(lines_of(path, encoding), start=1) if line.strip())
    best: tuple[tuple[int, bool], CsvHeader] | None = None
    for number, line in islice(lines, _LINES_SEARCHED_FOR_HEADER):
        readings = [_as_header(number, line, delimiter) for delimiter in delimiters]
        found, header = max(
            ((len(wanted & set(map(simplified, each.names))), each) for each in readings),
            key=lambda reading: (reading[0], len(reading[1].names)),
        )
        if found == len(wanted):
            # One name may also be a value, in a row under a header that lacks it.
            above = best[1] if best and found == 1 else None
            is_row = above and above.delimiter == header.delimiter and len(above.names) >= len(header.names) > 1
            return above if is_row else header
        if header.names and (best is None or (found, len(header.names) > 1) > best[0]):
            best = (found, len(header.names) > 1), header
    return best[1] if best else None


def _as_header(number: int, line: str, delimiter: str) -> CsvHeader:
    names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    while names and not names[-1]:
        names.pop()
    return CsvHeader(number, delimiter, names, 0 < line.count(f"{delimiter} ") >= len(names) - 1)


def _quotes_are_text(lines: Iterator[str]) -> bool:
    """Tell whether a tab-separated file has no quoting: a quote stays open, yet all its lines are equally wide."""
    widths, unclosed = set(), False
    for line in filter(str.strip, lines):
        widths.add(line.count("\t"))
        if not unclosed and '"' in line:
            quoted = [cell for cell in line.removesuffix("\n").split("\t") if cell.startswith('"')]
            unclosed = not all(map(_COMPLETE_QUOTED_VALUE.fullmatch, quoted))
    return unclosed and len(widths) == 1


def _wrong_width(path: Path, line: int, values: int, header: CsvHeader) -> DataError:
    remedy = f"Put double quotes around a text that contains {header.delimiter!r}."
    return DataError(
        f"{path}, line {line}, has {values} values for {len(header.names)} columns. "
        + (remedy if values > len(header.names) else "Complete the row, or remove it.")
    )


def delimited_rows(path: Path, encoding: str, columns: Sequence[Column], header: CsvHeader | None) -> Iterator[Row]:
    """Yield the rows under the header, and refuse one whose values may have shifted."""
    if header is None:
        return
    names, delimiter = header.names, header.delimiter
    found = [find_column(column, names, f"{path}, line {header.line},") for column in columns]
    places = [None if name is None else names.index(name) for name in found]
    present = [place for place in places if place is not None] or [0]
    first, last = present[0], max(present)

    def body() -> Iterator[str]:
        return islice(lines_of(path, encoding), header.line, None)

    plain = delimiter == "\t" and _quotes_are_text(body())
    reader = csv.reader(
        body(),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if plain else csv.QUOTE_MINIMAL,
        strict=True,
        skipinitialspace=header.spaced,
    )
    line = header.line + 1
    first_with_width: dict[int, int] = {}
    try:
        for cells in reader:
            start, line = line, header.line + reader.line_num + 1
            if not "".join(cells).strip():
                continue
            if len(cells) <= last or "".join(cells[len(names) :]).strip():
                raise _wrong_width(path, start, len(cells), header)
            # A stray delimiter also shifts a row whose last column is empty. Only the other rows' width shows it.
            first_with_width.setdefault(max(len(cells), len(names)), start)
            if last < len(names) - 1 and len(first_with_width) > 1:
                raise _wrong_width(path, first_with_width[max(first_with_width)], max(first_with_width), header)
            # Files that were joined repeat their header.
            if cells[first].strip() != names[first] or [cell.strip() for cell in cells[: len(names)]] != names:
                yield start, [None if place is None else cells[place] for place in places]
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(f"{path}, line {line},") from error
        raise DataError(
            f"{path}, line {line}, is malformed: {error}. Put double quotes around a text that "
            "contains one, and double those inside it."
        ) from error
