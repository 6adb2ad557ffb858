"""Opens a text file in the encoding that it was saved with, or names the line that cannot be decoded."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple, TextIO, cast

import charset_normalizer

from anychip.errors import DataError, warn

_CHUNK = 2**20


class _BadLine(NamedTuple):
    number: int
    cause: str
    #: The bytes around it, or none if they are a stray byte and so no sign of another encoding.
    sample: bytes


def _open_bytes(path: Path) -> BinaryIO:
    return cast(BinaryIO, gzip.open(path)) if path.suffix.lower() == ".gz" else path.open("rb")


def chunks_of(path: Path) -> Iterator[bytes]:
    """Yield a file's bytes a MiB at a time, unpacked if it is a `.gz`."""
    try:
        if path.exists() and not (path.is_file() or path.is_dir()):
            raise DataError(f"{path} is a pipe or a device, and cannot be read twice. Save it as a file.")
        with _open_bytes(path) as file:
            while chunk := file.read(_CHUNK):
                # Half of a UTF-16 surrogate pair at a chunk's end would rule that encoding out.
                yield chunk + file.read(2) if 0xD8 <= max(chunk[-2:]) <= 0xDB else chunk
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}. Check the path.") from error


def open_text(path: Path, encoding: str) -> TextIO:
    """Open a file as text, with every kind of line end read as a newline."""
    return io.TextIOWrapper(_open_bytes(path), encoding=encoding)


def find_encoding(path: Path, declared: str | None = None, remedy: str = "Save the file as UTF-8.") -> str:
    """Return an encoding that decodes all of the file. `declared` applies to a file that is not Unicode."""
    # charset_normalizer takes some valid UTF-8 for Windows-1252, such as a line with a zero-width space.
    if (bad := _first_bad_line(path, "utf_8")) is None:
        return "utf_8_sig"
    # Given more to choose from, it takes English with a few accents for another code page, or for UTF-16.
    unmarked = ["utf_8", "utf_16_le", "utf_16_be"] if b"\0" in bad.sample else ["cp1252"]
    candidates = ["utf_16", "utf_32", *([] if declared else unmarked)]
    match = charset_normalizer.from_bytes(bad.sample, cp_isolation=candidates).best()
    encoding = match.encoding if match and bad.sample else declared or "utf_8"
    if still_bad := _first_bad_line(path, encoding):
        raise DataError(f"{path}, line {still_bad.number}, {still_bad.cause}. {remedy}")
    if encoding == "cp1252" and not declared:
        warn(f"{path}, line {bad.number}, is not UTF-8, so it is read as Windows-1252. Not so? {remedy}")
    return encoding


def _first_bad_line(path: Path, encoding: str) -> _BadLine | None:
    """Find the first line that is not text in this encoding."""
    decoder = codecs.getincrementaldecoder(encoding)()
    line, only_ascii, chunk = 1, True, b""
    try:
        for chunk in chunks_of(path):
            text = decoder.decode(chunk)
            if (nul := text.find("\0")) >= 0:
                sample = chunk if chunk.count(0) > 1 else b""
                return _BadLine(line + text.count("\n", 0, nul), "has a NUL byte that must be removed", sample)
            line += text.count("\n") or text.count("\r")
            only_ascii = only_ascii and text.isascii()
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        before = error.object[: error.start]
        line += before.count(b"\n") or before.count(b"\r")
        sample = chunk if only_ascii and before.isascii() else b""
        return _BadLine(line, f"is not {encoding.upper().replace('_', '-')}", sample)
    return None
