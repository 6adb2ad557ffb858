"""Turns text and completions into a language model's tokens, and marks those that it is to predict."""

from collections.abc import Iterable, Iterator

from anychip.batching.tensors import IGNORED
from anychip.recipes.data.cache import Batch, TableFacts
from anychip.recipes.models import Tokenizer

#: An example's tokens, and for each either itself or `IGNORED`.
Labelled = tuple[list[int], list[int]]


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
