"""Reads a JSON list of objects, or JSON Lines, a row at a time."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO

from anychip.errors import DataError
from anychip.recipes.data.cells import LONGEST_ROW, Column, JsonNumber, Row, find_column, simplified, too_long
from anychip.recipes.decoding import open_text

_SPACE = re.compile(r"[\s\ufeff\x1a]*")
_KEY = re.compile(r'\s*([{,])\s*"([^"\\]*)"\s*:\s*')
_LIST_OF_OBJECTS = re.compile(r"\[\s*\{")
_CHUNK = 2**20


class _RepeatedKey(ValueError):
    pass


def _object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(found := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise _RepeatedKey(next(key for key, own in zip(keys, [*found, None], strict=False) if key != own))
    return found


class _JsonScanner:
    """Feeds a file to the `json` module one value at a time, and counts its lines.

    Streaming parsers give no line for a value, respell numbers, and refuse the NaN that Python itself writes.
    """

    def __init__(self, path: Path, file: TextIO) -> None:
        self._path, self._file = path, file
        self._decoder = json.JSONDecoder(
            parse_int=JsonNumber, parse_float=JsonNumber, object_pairs_hook=_object, strict=False
        )
        self._text, self._at = "", 0
        self.line = 1

    def _read_more(self) -> bool:
        more = self._file.read(_CHUNK)
        self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _advance(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def peek(self) -> str:
        """Return the next character that is not a space, or nothing at the end."""
        while True:
            self._advance(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self._at += 1
        return found

    def value(self) -> object:
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut_off = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 10
                line = self.line + self._text[self._at : error.pos].rstrip().count("\n")
                if cut_off and len(self._text) - self._at > LONGEST_ROW:
                    raise too_long(f"{self._path}, line {self.line},") from None
                if not (cut_off and self._read_more()):
                    raise self.invalid(error.msg.removesuffix(" at"), line) from error
            except _RepeatedKey as error:
                raise self.invalid(f"the key {error.args[0]!r} stands twice in one object", self.line) from None
            except RecursionError:
                raise self.invalid("it is nested too deeply", self.line) from None
            else:
                self._advance(end)
                return value

    def opens_list_under(self, columns: Sequence[str]) -> bool:
        """Step into a file such as {"data": [{...}]}, unless that key is itself a column."""
        self.peek()
        if (start := self._start_of_list(set(map(simplified, columns)))) is None:
            return False
        # In JSON Lines another object follows, and the list is just a column that nobody asked for.
        if re.search(r"\}[ \t]*\n\s*\{", self._text):
            return False
        self._advance(start)
        return True

    def _start_of_list(self, columns: set[str]) -> int | None:
        """Find the first list of objects in the object that begins here, past any other entries."""
        at, opening = self._at, "{"
        while (key := _KEY.match(self._text, at)) and key[1] == opening and simplified(key[2]) not in columns:
            if _LIST_OF_OBJECTS.match(self._text, key.end()):
                return key.end()
            try:
                at, opening = self._decoder.raw_decode(self._text, key.end())[1], ","
            except (ValueError, RecursionError):
                break
        return None

    def invalid(self, cause: str, line: int) -> DataError:
        return DataError(
            f"{self._path}, line {line}, is not valid JSON: {cause}. "
            "Give a list of objects, or one object on each line."
        )


def _values(scanner: _JsonScanner, columns: Sequence[str]) -> Iterator[tuple[int, object]]:
    wrapped = scanner.opens_list_under(columns)
    if not scanner.take("["):
        while scanner.peek():
            yield scanner.line, scanner.value()
            scanner.take(",")
        return
    while not scanner.take("]"):
        yield scanner.line, scanner.value()
        if not scanner.take(",") and scanner.peek() != "]":
            raise scanner.invalid("a comma or the list's ] is missing", scanner.line)
    while wrapped and scanner.take(","):
        key = scanner.value()
        if not scanner.take(":") or isinstance(scanner.value(), list):
            raise scanner.invalid(f"{key!r} follows the list of rows, so it is unclear which to read", scanner.line)
    if (wrapped and not scanner.take("}")) or scanner.peek():
        raise scanner.invalid("more follows the list of rows", scanner.line)


def json_rows(path: Path, encoding: str, columns: Sequence[Column]) -> Iterator[Row]:
    names = [column.name for column in columns]
    with open_text(path, encoding) as file:
        for line, row in _values(_JsonScanner(path, file), names):
            if not isinstance(row, dict):
                raise DataError(f'{path}, line {line}, is not an object. Give each row as {{"{names[0]}": ...}}.')
            if row:
                keys = [
                    c.name if c.name in row else find_column(c, list(row), f"{path}, line {line},") for c in columns
                ]
                yield line, [row.get(key) for key in keys]
