"""Lets a language model continue a few prompts, for the closing summary."""

from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import datasets
import torch

from anychip.batching.tensors import IGNORED
from anychip.layout.placed_model import PlacedModel
from anychip.recipes.models import Tokenizer
from anychip.recipes.settings.job import Job

_MOST_NEW_TOKENS = 64
#: How far a sample may run on past the length of the expected answer.
_SPARE_TOKENS = 16
_MOST_SECONDS = 20.0
#: Of plain text, so many tokens are the prompt.
_OPENING_TOKENS = 32


@dataclass(frozen=True)
class GeneratedSample:
    prompt: str
    expected: str
    generated: str


def obstacle_to_generating(job: Job, placed: PlacedModel) -> str | None:
    capabilities = placed.backend.capabilities
    obstacles = {
        "the model is sharded or offloaded": placed.mesh.shards_models,
        "this device would compile the model again for each new token": capabilities.lazy or capabilities.static_shapes,
        "the model has a choice head": job.has_choice_head,
    }
    return next((reason for reason, holds in obstacles.items() if holds), None)


def generate_samples(
    placed: PlacedModel, tokenizer: Tokenizer, examples: datasets.Dataset, count: int
) -> list[GeneratedSample]:
    """Generate greedily, on this rank alone, from examples that are spread over the set."""
    count = min(count, len(examples))
    placed.model.eval()
    with torch.no_grad(), torch.compiler.set_stance("force_eager"), placed.running():
        return [_sample(placed, tokenizer, examples[number * len(examples) // count]) for number in range(count)]


def _sample(placed: PlacedModel, tokenizer: Tokenizer, example: dict[str, list[int]]) -> GeneratedSample:
    model: Any = placed.model
    ids, labels = example["input_ids"], example["labels"]
    start = next(place for place, label in enumerate(labels) if label != IGNORED) or min(_OPENING_TOKENS, len(ids) // 2)
    expected = list(takewhile(lambda label: label != IGNORED, labels[start:]))[:_MOST_NEW_TOKENS]
    positions = getattr(model.config, "max_position_embeddings", None) or 0
    room = positions - start if positions > 0 else _MOST_NEW_TOKENS
    own_ends = model.generation_config.eos_token_id
    ends = {tokenizer.eos_token_id, *(own_ends if isinstance(own_ends, list) else [own_ends])} - {None}
    prompt = torch.tensor([ids[:start]], device=placed.backend.device)
    output = model.generate(
        input_ids=prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=min(len(expected) + _SPARE_TOKENS, _MOST_NEW_TOKENS, room),
        max_time=_MOST_SECONDS,
        do_sample=False,
        use_cache=True,
        eos_token_id=sorted(ends) or None,
    )
    generated = output[0, start:].tolist()
    cut_off = "" if generated[-1] in ends else "..."
    prompt_text, expected_text, text = (str(tokenizer.decode(each)) for each in (ids[:start], expected, generated))
    return GeneratedSample(prompt_text, expected_text, text + cut_off)
