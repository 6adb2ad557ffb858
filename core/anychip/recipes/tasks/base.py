"""Defines what the command asks of a task, and caches the tokens that a task makes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import datasets
import pyarrow as pa
import tokenizers
import xxhash
from datasets.fingerprint import Hasher
from transformers import TrainingArguments

from anychip.errors import DataError, warn
from anychip.recipes.data.cache import Batch, Cache, TableFacts
from anychip.recipes.data.cells import Column
from anychip.recipes.data.splits import Data
from anychip.recipes.data.tables import Examples
from anychip.recipes.models import LoadedModel, ModelRequest, Tokenizer
from anychip.recipes.settings.job import Job

TOKENS = pa.list_(pa.int32())


class Task(ABC):
    #: peft's name for the task.
    peft_task: ClassVar[str]
    #: What an evaluation gives, beside the loss.
    metrics: tuple[str, ...]

    def __init__(self, job: Job, args: TrainingArguments) -> None:
        self.job, self.args = job, args

    @property
    @abstractmethod
    def columns(self) -> dict[str, Column]:
        """The columns to read, by their use."""

    @property
    @abstractmethod
    def reading(self) -> str:
        """What the columns are read as, for the plan."""

    @abstractmethod
    def load(self, data: Data, request: ModelRequest) -> LoadedModel:
        """Load the model and its tokenizer, with a head that suits the data."""

    @abstractmethod
    def encode(self, examples: Examples, loaded: LoadedModel, cache: Cache) -> datasets.Dataset:
        """Tokenize examples into the model's inputs."""

    @abstractmethod
    def trainer_keywords(self, loaded: LoadedModel) -> dict[str, Any]:
        """Return what the Trainer needs for this task, such as its collator."""


def tokenized(
    examples: Examples,
    tokenizer: Tokenizer,
    limit: int,
    cache: Cache,
    options: list[object],
    schema: dict[str, pa.DataType],
    make: Callable[[TableFacts], Iterator[Batch]],
) -> datasets.Dataset:
    """Cache the batches of `make`, and warn of what it truncated or dropped. `options` are all else that it reads."""
    key = [examples.key, _tokenizer_key(tokenizer), limit, options, list(schema)]
    table, facts = cache.table(key, schema, make)
    if facts["cut"]:
        warn(f"{facts['cut']} of {len(examples)} examples of {examples.name} are truncated to {limit} tokens.")
    if not len(table):
        raise DataError(
            f"{examples.name} has no token to predict within {limit}. Give more text, or raise --max-length."
        )
    if unseen := facts.get("unseen_tools"):
        warn(
            f"The chat template leaves out the tools of {unseen} examples of {examples.name}, so the model never sees "
            "them. Give --chat-template chatml or a Jinja file that writes them, or --no-tools."
        )
    if role := facts.get("odd_role"):
        warn(
            f"{examples.name} has messages from {role[:40]!r}, which are not learnt. If they should be, say assistant."
        )
    if facts["dropped"]:
        warn(f"{facts['dropped']} examples of {examples.name} have no token to predict; left out.")
    return table


def _tokenizer_key(tokenizer: Tokenizer) -> list[object]:
    if not tokenizer.is_fast:
        return [Hasher.hash(tokenizer)]
    # Each call leaves its own truncation and padding in the backend.
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    rules = xxhash.xxh3_128_hexdigest(tokenizer.backend_tokenizer.to_str().encode())
    habits = [getattr(tokenizer, name, None) for name in ("truncation_side", "split_special_tokens", "chat_template")]
    return [type(tokenizer).__name__, tokenizers.__version__, rules, tokenizer.special_tokens_map, habits]
