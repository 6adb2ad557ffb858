"""What the command asks of a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import datasets
import pyarrow as pa
import tokenizers
import xxhash
from datasets.fingerprint import Hasher

from anychip.errors import DataError, warn
from anychip.recipes.data.cache import Batch, Cache, Facts
from anychip.recipes.data.cells import Column
from anychip.recipes.data.splits import Data
from anychip.recipes.data.tables import Rows
from anychip.recipes.models import Loaded
from anychip.recipes.settings.job import Job

TOKENS = pa.list_(pa.int32())


class Task(ABC):
    #: peft's name for it.
    peft_task: ClassVar[str]
    #: By their use.
    columns: dict[str, Column]
    #: What an evaluation gives, beside the loss.
    metrics: tuple[str, ...]

    def __init__(self, job: Job, args: Any) -> None:
        self.job, self.args = job, args

    @abstractmethod
    def load(self, data: Data) -> Loaded: ...

    @abstractmethod
    def encode(self, rows: Rows, loaded: Loaded, cache: Cache) -> datasets.Dataset: ...

    @abstractmethod
    def trainer_keywords(self, loaded: Loaded) -> dict[str, Any]: ...


def tokenized(
    rows: Rows,
    tokenizer: Any,
    limit: int,
    cache: Cache,
    options: list[Any],
    schema: dict[str, Any],
    make: Callable[[Facts], Iterator[Batch]],
) -> datasets.Dataset:
    """`make` counts the rows that it has "cut" and "dropped". `options` are all else that it depends on."""
    key = [rows.key, _tokenizer_key(tokenizer), limit, options, list(schema)]

    def counting(facts: Facts) -> Iterator[Batch]:
        facts.update(cut=0, dropped=0)
        return make(facts)

    table, facts = cache.table(key, schema, counting)
    if facts["cut"]:
        warn(f"{facts['cut']} of {len(rows)} rows of {rows.name} are cut to {limit} tokens.")
    if not len(table):
        raise DataError(f"{rows.name} has no token to predict within {limit}. Give more text, or raise --max-length.")
    if facts["dropped"]:
        warn(f"{facts['dropped']} rows of {rows.name} have no token to predict; left out.")
    return table


def _tokenizer_key(tokenizer: Any) -> list[Any]:
    if not tokenizer.is_fast:
        return [Hasher.hash(tokenizer)]
    # Each call leaves its own truncation and padding in the backend.
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    rules = xxhash.xxh3_128_hexdigest(tokenizer.backend_tokenizer.to_str().encode())
    habits = [getattr(tokenizer, name, None) for name in ("truncation_side", "split_special_tokens", "chat_template")]
    return [type(tokenizer).__name__, tokenizers.__version__, rules, tokenizer.special_tokens_map, habits]
