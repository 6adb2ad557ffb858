"""What a race trains: models of several sizes, built from configurations, on random examples of uneven lengths."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from anychip.testing.checks.tiny_models import examples_in

_CLASSES = 8
#: The time that a step's matrix products may take at the device's best speed. The full step takes a few times that.
_PRODUCT_SECONDS = 0.25


@dataclass(frozen=True)
class RaceSize:
    width: int
    layers: int
    vocabulary: int
    #: The examples in a step.
    examples: int
    #: The tokens of the longest example.
    longest: int

    @property
    def operations(self) -> int:
        """About how many floating-point operations a step of the language model takes."""
        return 6 * (16 * self.layers * self.width**2 + self.vocabulary * self.width) * self.examples * self.longest


SIZES = (
    RaceSize(width=1024, layers=24, vocabulary=32768, examples=32, longest=256),
    RaceSize(width=768, layers=12, vocabulary=32768, examples=32, longest=128),
    RaceSize(width=512, layers=8, vocabulary=16384, examples=16, longest=128),
    RaceSize(width=384, layers=4, vocabulary=8192, examples=16, longest=64),
    RaceSize(width=256, layers=2, vocabulary=4096, examples=8, longest=64),
    RaceSize(width=128, layers=2, vocabulary=8192, examples=8, longest=32),
    RaceSize(width=64, layers=1, vocabulary=512, examples=4, longest=16),
)


def sizes_for(operations_a_second: float) -> list[RaceSize]:
    """Return the sizes that a device is fast enough for, the largest first, and always the smallest."""
    return [size for size in SIZES[:-1] if size.operations <= _PRODUCT_SECONDS * operations_a_second] + [SIZES[-1]]


def race_model(family: str, size: RaceSize) -> Any:
    """Build a BERT classifier or a Llama language model, with the family's usual dropout."""
    config = transformers.AutoConfig.for_model(
        family,
        hidden_size=size.width,
        intermediate_size=4 * size.width,
        num_hidden_layers=size.layers,
        num_attention_heads=size.width // 64,
        vocab_size=size.vocabulary,
        pad_token_id=0,
        num_labels=_CLASSES,
        use_cache=False,
    )
    head: Any = (
        transformers.AutoModelForSequenceClassification if family == "bert" else transformers.AutoModelForCausalLM
    )
    torch.manual_seed(0)
    return head.from_config(config)


def race_examples(family: str, size: RaceSize, steps: int) -> list[dict[str, torch.Tensor]]:
    """Draw right-padded examples whose lengths are log-normal, with a median of a third of the longest."""
    generator, count = torch.Generator().manual_seed(0), steps * size.examples
    lengths = torch.empty(count, 1).log_normal_(math.log(size.longest / 3), 0.5, generator=generator).clamp(min=2)
    mask = torch.arange(size.longest) < lengths
    ids = torch.randint(1, size.vocabulary, (count, size.longest), generator=generator) * mask
    labels = (
        torch.randint(_CLASSES, (count,), generator=generator) if family == "bert" else ids.masked_fill(~mask, -100)
    )
    return examples_in({"input_ids": ids, "attention_mask": mask.long(), "labels": labels})
