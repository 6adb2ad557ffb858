"""A language model, on plain text, on prompts with completions, or on chats."""

import copy
import dataclasses
import random
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
from transformers import AutoModelForCausalLM, DataCollatorForSeq2Seq
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from anychip.batching.padding import Padding
from anychip.errors import DataError, SettingError, warn
from anychip.recipes.data.cache import Batch, Cache, Facts
from anychip.recipes.data.cells import Column
from anychip.recipes.data.splits import Data
from anychip.recipes.data.tables import Rows
from anychip.recipes.decoding import find_encoding, open_text
from anychip.recipes.models import Loaded, load_config, load_model, longest_input
from anychip.recipes.settings.job import Job
from anychip.recipes.tasks import choice_head, sequences
from anychip.recipes.tasks.base import TOKENS, Task, tokenized
from anychip.runtime import active_backend

_DEFAULT_BLOCK = 1024
_DRAWS_FOR_A_DISTRACTOR = 100


class CausalLM(Task):
    peft_task = "CAUSAL_LM"

    def __init__(self, job: Job, args: Any) -> None:
        super().__init__(job, args)
        self.metrics = ("perplexity", "choice_accuracy") if job.has_choice_head else ("perplexity",)
        if job.prompt_column and job.completion_column:
            self.columns = {"prompt": Column(job.prompt_column), "completion": Column(job.completion_column)}
            for number, name in enumerate(job.distractor_columns or (), start=1):
                self.columns[f"distractor {number}"] = Column(name, "texts")
        elif job.messages_column:
            self.columns = {"messages": Column(job.messages_column, "messages")}
        else:
            self.columns = {"text": Column(job.text_column)}

    def load(self, data: Data) -> Loaded:
        job, config = self.job, load_config(self.job)
        masks = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False)
        if masks or config.is_encoder_decoder:
            raise SettingError(
                f"A {config.model_type} model sees the tokens that follow, so it cannot learn to predict them. "
                "Give --model a causal one, such as distilbert/distilgpt2."
            )
        loaded = load_model(job, AutoModelForCausalLM, config)
        if job.chat_template:
            with open_text(path := Path(job.chat_template), find_encoding(path)) as file:
                loaded.tokenizer.chat_template = file.read()
        elif job.messages_column and not loaded.tokenizer.chat_template:
            warn("The tokenizer has no chat template, so it gets a plain one.")
            loaded.tokenizer.chat_template = sequences.PLAIN_CHAT_TEMPLATE
        if not job.has_choice_head:
            return loaded
        weights = choice_head.LossWeights(job.lm_loss_weight, job.choice_loss_weight, self.args.label_smoothing_factor)
        if choice_head.add_choice_head(loaded.model, weights, job.model):
            return loaded
        return dataclasses.replace(loaded, untrained=[*loaded.untrained, f"{choice_head.HEAD}.weight"])

    def encode(self, rows: Rows, loaded: Loaded, cache: Cache) -> datasets.Dataset:
        job, tokenizer, limit = self.job, loaded.tokenizer, longest_input(self.job, loaded)
        schema = {"input_ids": TOKENS, "labels": TOKENS}
        if "text" in self.columns:
            limit = job.max_length or min(limit, _DEFAULT_BLOCK)
            make = self._blocks
        elif job.has_choice_head:
            make, schema = self._choices, {"input_ids": pa.list_(TOKENS), "targets": TOKENS}
        else:
            make = self._chats if job.messages_column else self._completions
        options = [list(self.columns), job.separator, job.distractors, job.split_seed]
        return tokenized(rows, tokenizer, limit, cache, options, schema, partial(make, rows, tokenizer, limit))

    def _blocks(self, rows: Rows, tokenizer: Any, limit: int, facts: Facts) -> Iterator[Batch]:
        return sequences.blocks(tokenizer, rows.batches("text"), limit, rows.continuous)

    def _chats(self, rows: Rows, tokenizer: Any, limit: int, facts: Facts) -> Iterator[Batch]:
        for batch in rows.batches("messages"):
            yield sequences.as_batch(sequences.chats(tokenizer, batch["messages"], limit, facts), facts)

    def _completions(self, rows: Rows, tokenizer: Any, limit: int, facts: Facts) -> Iterator[Batch]:
        completions = sequences.Completions(tokenizer, limit, self.job.separator)
        for batch in rows.batches("prompt", "completion"):
            encoded, cut = zip(*completions.encode(batch["prompt"], batch["completion"]), strict=True)
            facts["cut"] += sum(cut)
            yield sequences.as_batch(encoded, facts)

    def _choices(self, rows: Rows, tokenizer: Any, limit: int, facts: Facts) -> Iterator[Batch]:
        completions = sequences.Completions(tokenizer, limit, self.job.separator)
        for batch, wrong in self._drawn_distractors(rows) if self.job.distractors else self._given_distractors(rows):
            choices = [batch["completion"], *map(list, zip(*wrong, strict=True))]
            by_row = list(zip(*(completions.encode(batch["prompt"], texts) for texts in choices), strict=True))
            facts["cut"] += sum(any(cut for _, cut in row) for row in by_row)
            yield {
                "input_ids": [[ids for (ids, _), _ in row] for row in by_row],
                "targets": [targets for ((_, targets), _), *_ in by_row],
            }

    def _given_distractors(self, rows: Rows) -> Iterator[tuple[Batch, list[list[str]]]]:
        uses, expected = [use for use in self.columns if use.startswith("distractor")], None
        for batch in rows.batches():
            wrong = [[text for use in uses for text in batch[use][row]] for row in range(len(batch["prompt"]))]
            expected = expected or len(wrong[0])
            for prompt, texts in zip(batch["prompt"], wrong, strict=True):
                if len(texts) != expected:
                    raise DataError(
                        f"{rows.name} has {len(texts)} distractors for the prompt {prompt[:60]!r}, and {expected} "
                        "for the first. Give each row as many."
                    )
            yield batch, wrong

    def _drawn_distractors(self, rows: Rows) -> Iterator[tuple[Batch, list[list[str]]]]:
        """From the same side of the split, and never from a row with the same prompt, which would be right too."""
        places, rng = np.flatnonzero(rows.kept), random.Random(self.job.split_seed)
        table = rows.table.select_columns(["prompt", "completion"])

        def draw(prompt: str, completion: str) -> str:
            for _ in range(_DRAWS_FOR_A_DISTRACTOR):
                other = table[int(places[int(rng.random() * len(places))])]
                if other["prompt"] != prompt and other["completion"] != completion:
                    return str(other["completion"])
            raise DataError(
                f"{rows.name} has too few different prompts among {len(rows)} rows to draw distractors from. "
                "Give more rows, a larger --eval-fraction, or --distractor-columns."
            )

        for batch in rows.batches("prompt", "completion"):
            yield (
                batch,
                [[draw(*row) for _ in range(self.job.distractors)] for row in zip(*batch.values(), strict=True)],
            )

    def trainer_keywords(self, loaded: Loaded) -> dict[str, Any]:
        if self.job.has_choice_head:
            padding = Padding.wanted_by(active_backend().capabilities, loaded.model.config, 1)
            collator = choice_head.ChoiceCollator(loaded.tokenizer.pad_token_id, padding)
            return {"data_collator": collator, "compute_metrics": choice_head.choice_metrics}
        # Padding on the left would move a row's positions with the batch that it is in.
        padder = copy.copy(loaded.tokenizer)
        padder.padding_side = "right"
        return {"data_collator": DataCollatorForSeq2Seq(padder)}
