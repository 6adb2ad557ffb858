"""Trains a language model on plain text, on prompts with completions, or on chats."""

import copy
import dataclasses
import random
from collections.abc import Iterator
from functools import cached_property, partial
from itertools import chain
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
from transformers import AutoModelForCausalLM, DataCollatorForSeq2Seq, TrainingArguments
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from anychip.batching.padding import Padding
from anychip.errors import DataError, SettingError
from anychip.recipes.data.cache import Batch, Cache, TableFacts
from anychip.recipes.data.cells import Column
from anychip.recipes.data.splits import Data
from anychip.recipes.data.tables import Examples
from anychip.recipes.models import LoadedModel, ModelRequest, Tokenizer, load_config, load_model, longest_input
from anychip.recipes.settings.job import Job
from anychip.recipes.tasks import choice_head, sequences
from anychip.recipes.tasks.base import TOKENS, Task, tokenized
from anychip.recipes.tasks.causal_columns import ExampleKind, choose_columns
from anychip.recipes.tasks.chat_templates import set_chat_template
from anychip.recipes.tasks.chats import chats_in, encode_chats
from anychip.runtime import active_backend

_DEFAULT_BLOCK = 1024
_DRAWS_FOR_A_DISTRACTOR = 100


class CausalLM(Task):
    peft_task = "CAUSAL_LM"

    def __init__(self, job: Job, args: TrainingArguments) -> None:
        super().__init__(job, args)
        self.metrics = ("perplexity", "choice_accuracy") if job.has_choice_head else ("perplexity",)

    @cached_property
    def _kind(self) -> ExampleKind:
        return choose_columns(self.job)

    @property
    def columns(self) -> dict[str, Column]:
        return self._kind.columns

    @property
    def reading(self) -> str:
        return f"read as {self._kind.description}"

    def load(self, data: Data, request: ModelRequest) -> LoadedModel:
        job, config = self.job, load_config(self.job, request.adapter)
        self._require_named_columns(data)
        masks = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False)
        if masks or config.is_encoder_decoder:
            raise SettingError(
                f"A {config.model_type} model sees the tokens that follow, so it cannot learn to predict them. "
                "Give --model a causal one, such as distilbert/distilgpt2."
            )
        loaded = load_model(request, AutoModelForCausalLM, config)
        if self._kind.uses_chat_template:
            set_chat_template(loaded.tokenizer, job.chat_template)
        if not job.has_choice_head:
            return loaded
        weights = choice_head.LossWeights(job.lm_loss_weight, job.choice_loss_weight, self.args.label_smoothing_factor)
        if choice_head.add_choice_head(loaded.model, weights, job.model):
            return loaded
        return dataclasses.replace(loaded, untrained=[*loaded.untrained, f"{choice_head.HEAD}.weight"])

    def _require_named_columns(self, data: Data) -> None:
        """Any row may lack these, so only all the rows together show that a name is wrong."""
        for use, name in {"tools": self.job.tools_column, "input": self.job.input_column}.items():
            batches = (batch for part in data.parts().values() for batch in part.batches(use))
            if name and not any(any(batch[use]) for batch in batches):
                raise DataError(f"No example has anything in the column {name!r}. Correct --{use}-column, or drop it.")

    def encode(self, examples: Examples, loaded: LoadedModel, cache: Cache) -> datasets.Dataset:
        job, tokenizer, limit = self.job, loaded.tokenizer, longest_input(self.job, loaded)
        schema = {"input_ids": TOKENS, "labels": TOKENS}
        if "text" in self.columns:
            limit = job.max_length or min(limit, _DEFAULT_BLOCK)
            make = self._blocks
        elif job.has_choice_head:
            make, schema = self._choices, {"input_ids": pa.list_(TOKENS), "targets": TOKENS}
        else:
            make = self._chats if self._kind.uses_chat_template else self._completions
        options = [
            [(use, column.kind) for use, column in self.columns.items()],
            job.separator,
            job.distractors,
            job.split_seed,
        ]
        return tokenized(examples, tokenizer, limit, cache, options, schema, partial(make, examples, tokenizer, limit))

    def _blocks(self, examples: Examples, tokenizer: Tokenizer, limit: int, facts: TableFacts) -> Iterator[Batch]:
        return sequences.blocks(tokenizer, examples.batches("text"), limit, examples.continuous)

    def _chats(self, examples: Examples, tokenizer: Tokenizer, limit: int, facts: TableFacts) -> Iterator[Batch]:
        for batch in examples.batches(*self.columns):
            yield sequences.as_batch(encode_chats(tokenizer, list(chats_in(batch)), limit, facts), facts)

    def _completions(self, examples: Examples, tokenizer: Tokenizer, limit: int, facts: TableFacts) -> Iterator[Batch]:
        completions = sequences.CompletionEncoder(tokenizer, limit, self.job.separator)
        for batch in examples.batches("prompt", "completion"):
            encoded, cut = zip(*completions.encode(batch["prompt"], batch["completion"]), strict=True)
            facts["cut"] += sum(cut)
            yield sequences.as_batch(encoded, facts)

    def _choices(self, examples: Examples, tokenizer: Tokenizer, limit: int, facts: TableFacts) -> Iterator[Batch]:
        completions = sequences.CompletionEncoder(tokenizer, limit, self.job.separator)
        with_distractors = self._drawn_distractors if self.job.distractors else self._given_distractors
        for batch, wrong in with_distractors(examples):
            choices = [batch["completion"], *map(list, zip(*wrong, strict=True))]
            by_example = list(zip(*(completions.encode(batch["prompt"], texts) for texts in choices), strict=True))
            facts["cut"] += sum(any(cut for _, cut in example) for example in by_example)
            yield {
                "input_ids": [[ids for (ids, _), _ in example] for example in by_example],
                "targets": [targets for ((_, targets), _), *_ in by_example],
            }

    def _given_distractors(self, examples: Examples) -> Iterator[tuple[Batch, list[list[str]]]]:
        uses, expected = [use for use in self.columns if use.startswith("distractor")], None
        for batch in examples.batches():
            wrong = [list(chain(*lists)) for lists in zip(*(batch[use] for use in uses), strict=True)]
            expected = expected or len(wrong[0])
            for prompt, texts in zip(batch["prompt"], wrong, strict=True):
                if len(texts) != expected:
                    raise DataError(
                        f"{examples.name} has {len(texts)} distractors for the prompt {prompt[:60]!r}, and {expected} "
                        "for the first. Give each example as many."
                    )
            yield batch, wrong

    def _drawn_distractors(self, examples: Examples) -> Iterator[tuple[Batch, list[list[str]]]]:
        """Draw completions from the same side of the split, but not of the same prompt, which would be right too."""
        places, rng = np.flatnonzero(examples.kept), random.Random(self.job.split_seed)
        table = examples.table.select_columns(["prompt", "completion"])

        def draw(prompt: str, completion: str) -> str:
            for _ in range(_DRAWS_FOR_A_DISTRACTOR):
                other = table[int(places[int(rng.random() * len(places))])]
                if other["prompt"] != prompt and other["completion"] != completion:
                    return str(other["completion"])
            raise DataError(
                f"{examples.name} has too few different prompts among its {len(examples)} to draw distractors from. "
                "Give more examples, a larger --eval-fraction, or --distractor-columns."
            )

        for batch in examples.batches("prompt", "completion"):
            pairs = zip(batch["prompt"], batch["completion"], strict=True)
            yield batch, [[draw(*pair) for _ in range(self.job.distractors)] for pair in pairs]

    def trainer_keywords(self, loaded: LoadedModel) -> dict[str, Any]:
        if self.job.has_choice_head:
            padding = Padding.wanted_by(active_backend().capabilities, loaded.model.config, 1)
            collator = choice_head.ChoiceCollator(loaded.tokenizer.pad_token_id, padding)
            return {"data_collator": collator, "compute_metrics": choice_head.choice_metrics}
        # Padding on the left would move an example's positions with the batch that it is in.
        padder = copy.copy(loaded.tokenizer)
        padder.padding_side = "right"
        return {"data_collator": DataCollatorForSeq2Seq(padder)}
