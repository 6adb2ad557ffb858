"""Turns text, completions and chats into a language model's tokens, and marks those that it is to predict."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from anychip.batching.tensors import IGNORED
from anychip.errors import DataError, SettingError, describe
from anychip.recipes.data.cache import Batch, TableFacts
from anychip.recipes.models import Tokenizer

#: An example's tokens, and for each either itself or `IGNORED`.
Labelled = tuple[list[int], list[int]]

PLAIN_CHAT_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message['role'] }}:\n{{ message['content'] }}"
    "{{ message['tool_calls'] | tojson if message['tool_calls'] else '' }}"
    "{{ (eos_token or '') if message['role'] == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{{ '\\n' }}{% endif %}"
)


def _ids(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    return list(tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"])


def _start(tokenizer: Tokenizer) -> list[int]:
    """Return the tokens that the tokenizer itself puts before a text."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    marks = [*encoded["special_tokens_mask"], 0]
    return list(encoded["input_ids"][: marks.index(0)])


def _end(tokenizer: Tokenizer) -> list[int]:
    return [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]


def as_batch(examples: Iterable[Labelled], facts: TableFacts) -> Batch:
    batch: Batch = {"input_ids": [], "labels": []}
    for ids, labels in examples:
        # Nothing comes before the first token to predict it from.
        if any(label != IGNORED for label in labels[1:]):
            batch["input_ids"].append(ids)
            batch["labels"].append(labels)
        else:
            facts["dropped"] += 1
    return batch


def blocks(tokenizer: Tokenizer, batches: Iterable[Batch], size: int, continuous: bool) -> Iterator[Batch]:
    """Join texts and split them into blocks, of which the last may be short. Lines run on; documents get an end."""
    start, end = _start(tokenizer), _end(tokenizer)
    stream = list(start) if continuous else []
    for batch in batches:
        for ids in _ids(tokenizer, [f"{text}\n" if continuous or not end else text for text in batch["text"]]):
            stream += ids if continuous else [*start, *ids, *end]
        full = [stream[at : at + size] for at in range(0, len(stream) - size + 1, size)]
        stream = stream[len(full) * size :]
        yield {"input_ids": full, "labels": full}
    if len(stream) > 1:
        yield {"input_ids": [stream], "labels": [stream]}


class CompletionEncoder:
    def __init__(self, tokenizer: Tokenizer, limit: int, separator: str) -> None:
        self._tokenizer, self._limit, self._separator = tokenizer, limit, separator
        self._start, self._end = _start(tokenizer), _end(tokenizer)

    def encode(self, prompts: list[str], completions: list[str]) -> Iterator[tuple[Labelled, bool]]:
        """Yield each example, and whether it was truncated. A prompt is tokenized alone, as it is for generation."""
        prompt_ids = _ids(self._tokenizer, [prompt + self._separator for prompt in prompts])
        room = max(self._limit - len(self._start), 1)
        for prompt, completion in zip(prompt_ids, _ids(self._tokenizer, completions), strict=True):
            answer = completion + self._end
            # Each side has a claim to half the room. A prompt loses its start, and a completion its end.
            kept = min(len(prompt), max(room - len(answer), room // 2))
            before, after = self._start + prompt[len(prompt) - kept :], answer[: room - kept]
            yield (before + after, [IGNORED] * len(before) + after), len(prompt) + len(answer) > room


def chats(tokenizer: Tokenizer, stored: list[str], limit: int, facts: TableFacts) -> Iterator[Labelled]:
    if not tokenizer.is_fast:
        raise SettingError("Chat messages need a fast tokenizer, which knows each token's place. Give --tokenizer.")
    texts, spans = zip(*(_render(tokenizer, json.loads(messages)) for messages in stored), strict=True)
    encoded = tokenizer(list(texts), add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    for ids, places, answers in zip(encoded["input_ids"], encoded["offset_mapping"], spans, strict=True):
        facts["cut"] += len(ids) > limit
        counted = (any(start < last and first < end for start, end in answers) for first, last in places)
        yield ids[:limit], [token if counts else IGNORED for token, counts in zip(ids[:limit], counted, strict=False)]


def _render(tokenizer: Tokenizer, messages: list[dict[str, Any]]) -> tuple[str, list[tuple[int, int]]]:
    """Return the chat as text, and where in it the assistant speaks, up to the end of its turn."""

    def text_of(some: list[dict[str, Any]], prompting: bool = False) -> str:
        try:
            return str(tokenizer.apply_chat_template(some, tokenize=False, add_generation_prompt=prompting))
        except Exception as error:  # A template raises what it likes.
            raise DataError(
                f"The chat template refuses the chat that starts {messages[0]['content'][:60]!r} "
                f"({describe(error)}). Correct that chat, or give --chat-template."
            ) from error

    rendered, spans, reached = text_of(messages), [], 0
    for turn, message in enumerate(messages):
        content = message["content"].strip()
        found = rendered.find(content, reached)
        span = (found, found + len(content)) if found >= 0 else None
        if message["role"] == "assistant":
            before, through = text_of(messages[:turn], True) if turn else None, text_of(messages[: turn + 1])
            if before is not None and through.startswith(before) and rendered.startswith(through):
                span = (len(before), len(through.rstrip()))
            elif span is None:
                raise DataError(f"The chat template rewrites the answer {content[:60]!r}. Give --chat-template.")
            elif (end := tokenizer.eos_token) and rendered[span[1] :].lstrip().startswith(end):
                # Such a template writes earlier turns in another way than the last.
                span = (span[0], rendered.index(end, span[1]) + len(end))
            spans.append(span)
        reached = span[1] if span else reached
    return rendered, spans
