"""Writes Arrow tables to disk once, for `datasets` to map into memory."""

import json
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import datasets
import pyarrow as pa
import xxhash

from anychip.errors import DataError

#: Part of every key. Raise it when the same input comes to give other rows or tokens.
FORMAT_VERSION = 2

#: Some rows of a table, by column.
Batch = dict[str, list[Any]]


class TableFacts(TypedDict, total=False):
    """What was found while a table was made. It is kept beside the table."""

    fingerprint: str
    #: Rows without text.
    blank: int
    #: The last line that looks like a spreadsheet's total.
    total: int
    #: Examples that were truncated.
    cut: int
    #: Examples with no token to predict.
    dropped: int
    #: Chats whose tools the template left out.
    unseen_tools: int
    #: A role in a chat that is none of the usual ones.
    odd_role: str


@dataclass(frozen=True)
class Cache:
    folder: Path
    #: Make each table again, and keep that in place of the old one.
    ignored: bool = False

    @classmethod
    def at(cls, folder: str | None, ignored: bool) -> "Cache":
        home = os.environ.get("HF_DATASETS_CACHE") or datasets.config.HF_DATASETS_CACHE
        return cls(Path(folder).expanduser() if folder else Path(home).expanduser() / "anychip", ignored)

    def table(
        self, key: object, schema: dict[str, pa.DataType], make: Callable[[TableFacts], Iterator[Batch]]
    ) -> tuple[datasets.Dataset, TableFacts]:
        """Return the cached table, or write the batches of `make` first. `key` is all that the table depends on."""
        described = json.dumps([FORMAT_VERSION, key], sort_keys=True, default=repr)
        path = self.folder / f"{xxhash.xxh3_128_hexdigest(described.encode())}.arrow"
        if not self.ignored:
            with suppress(OSError, ValueError, KeyError):  # Missing or damaged.
                return _read(path)
        partial = path.with_name(f".{uuid.uuid4().hex}.partial")
        facts = TableFacts(blank=0, cut=0, dropped=0)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            columns = pa.schema(schema)
            with pa.OSFile(str(partial), "wb") as file, pa.ipc.new_stream(file, columns) as writer:
                for batch in make(facts):
                    writer.write_batch(pa.RecordBatch.from_pydict(batch, columns))
            size = partial.stat().st_size
            partial.replace(path)
            partial.write_text(json.dumps({**facts, "bytes": size}), encoding="utf-8")
            partial.replace(path.with_suffix(".json"))
        except OSError as error:
            raise DataError(
                f"Cannot write the cache in {self.folder}: {error}. Free some space, or give another --cache-dir."
            ) from error
        finally:
            with suppress(OSError):
                partial.unlink()
        return _read(path)


def _read(path: Path) -> tuple[datasets.Dataset, TableFacts]:
    facts = json.loads(path.with_suffix(".json").read_text(encoding="utf-8"))
    if path.stat().st_size != facts["bytes"]:
        raise ValueError(f"{path} is incomplete")
    return datasets.Dataset.from_file(str(path)), facts
