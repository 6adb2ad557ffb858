"""Opens a text file in whatever encoding it was saved with, or says why that cannot be told."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from anychip.errors import DataError, warn

_CHUNK = 2**20
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
# What other code pages, and UTF-8 among them, look like when they are read as Windows-1252.
_NOT_WESTERN = re.compile(
    "[À-ÿ]{4}|[^\x00-\x7f\xa0]{5}"  # Whole words of accents: Cyrillic, Greek, East Asian.
    "|[a-z][À-ÖØ-ÞŽŠŒŸ]|[a-z][øì][a-z]?[íì]"  # A capital inside a word: Mac Roman. Czech letters.
    # A sign inside a word: DOS, Polish.
    "|[A-Za-z][\xa1-\xac\xaf-\xb3\xb5\xb6\xb8-\xbf\u0192\u02c6\u02dc\u201a\u201e\u2020\u2021\u2030][A-Za-z]"
    "|[ÂÃâ][^\x00-\x7fÀ-ÿ]"
)


def _open_bytes(path: Path) -> BinaryIO:
    return cast(BinaryIO, gzip.open(path)) if path.suffix.lower() == ".gz" else path.open("rb")


def chunks_of(path: Path) -> Iterator[bytes]:
    try:
        if path.exists() and not (path.is_file() or path.is_dir()):
            raise DataError(f"{path} is a pipe or a device, and cannot be read twice. Save it as a file.")
        with _open_bytes(path) as file:
            while chunk := file.read(_CHUNK):
                yield chunk
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}. Check the path.") from error


def open_text(path: Path, encoding: str) -> TextIO:
    """Every kind of line end is read as a newline."""
    return io.TextIOWrapper(_open_bytes(path), encoding=encoding)


def find_encoding(path: Path, declared: str | None = None, remedy: str = "Save the file as UTF-8.") -> str:
    """An encoding in which the whole file can be read. `declared` is for a file that is not Unicode."""
    marked = _marked_encoding(next(chunks_of(path), b""))
    if (line := _first_fault(path, marked or "utf-8")) is None:
        return marked or "utf-8"
    if marked or declared:
        if not marked and declared and (line := _first_fault(path, declared)) is None:
            return declared
        name = (marked or declared or "").removesuffix("-sig").upper()
        raise DataError(f"{path}, line {line}, is not text in {name}. {remedy}")
    if _first_fault(path, "cp1252", _NOT_WESTERN) is not None:
        raise DataError(f"{path}, line {line}, is not UTF-8, and its encoding cannot be told. {remedy}")
    warn(f"{path}, line {line}, is not UTF-8, so it is read as Windows-1252. Not so? {remedy}")
    return "cp1252"


def _marked_encoding(start: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    # UTF-16 without a mark shows by the zero in each ASCII letter.
    even, odd = start[0:200:2].count(0), start[1:200:2].count(0)
    if max(even, odd) * 8 > len(start[:200]) and min(even, odd) * 4 < max(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _first_fault(path: Path, encoding: str, unlikely: re.Pattern[str] | None = None) -> int | None:
    """The first line that is not text in this encoding."""
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    try:
        for chunk in chunks_of(path):
            text = decoder.decode(chunk)
            if unlikely and (odd := unlikely.search(text)):
                return line + text.count("\n", 0, odd.start())
            if (zero := text.find("\0")) >= 0:
                line += text.count("\n", 0, zero)
                raise DataError(f"{path}, line {line}, has a NUL byte. Remove it, or save the file as text in UTF-8.")
            line += text.count("\n") or text.count("\r")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + (error.object.count(b"\n", 0, error.start) or error.object.count(b"\r", 0, error.start))
    return None
