"""Gives a language model a second head, which tells a prompt's completion from distractors."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch import nn
from torch.nn.functional import cross_entropy
from transformers import EvalPrediction, PreTrainedModel

from anychip.batching.padding import Padding
from anychip.batching.tensors import IGNORED

HEAD = "choice_head"


@dataclass(frozen=True)
class LossWeights:
    language: float
    choice: float
    smoothing: float


def add_choice_head(model: PreTrainedModel, weights: LossWeights, folder: str | None) -> bool:
    """Add the head and its loss to the model, and return whether the model's folder had a trained head.

    The model keeps its modules' names, so it is sharded, adapted and saved like any other, and loads without the head.
    """
    stock = type(model)

    def forward(
        self: PreTrainedModel,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        targets: torch.Tensor,
        labels: torch.Tensor,
        **_: object,
    ) -> dict[str, torch.Tensor]:
        """Compute both losses. Inputs are examples by choices by tokens; the right choice is first, so labels are 0."""
        right = stock.forward(
            self, input_ids[:, 0], attention_mask=attention_mask[:, 0], output_hidden_states=True, use_cache=False
        )
        wrong = self.base_model(
            input_ids[:, 1:].flatten(0, 1), attention_mask=attention_mask[:, 1:].flatten(0, 1), use_cache=False
        )[0]
        states = torch.cat([right.hidden_states[-1][:, None], wrong.unflatten(0, (len(input_ids), -1))], dim=1)
        last = (attention_mask.sum(-1) - 1).clamp(min=0)[..., None, None].expand(-1, -1, 1, states.shape[-1])
        scores = getattr(self, HEAD)(states.gather(2, last)).flatten(1).float()

        smoothing = weights.smoothing if self.training else 0.0
        logits, following = right.logits[:, :-1].float().flatten(0, 1), targets[:, 0, 1:]
        surprise = cross_entropy(logits, following.flatten(), reduction="none", label_smoothing=smoothing)
        surprise, tokens = surprise.view_as(following).sum(1), following.ne(IGNORED).sum(1)
        # Both parts are means over examples, so their sum splits exactly into micro-batches.
        language = (surprise / tokens.clamp(min=1)).mean()
        loss = weights.language * language + weights.choice * cross_entropy(scores, labels)
        return {"loss": loss, "scores": scores, "surprise": surprise, "tokens": tokens}

    # transformers looks a model's kind up by its class's name and module.
    model.__class__ = type(stock.__name__, (stock,), {"forward": forward, "__module__": stock.__module__})
    output = model.get_output_embeddings().weight
    head = nn.Linear(output.shape[1], 1, bias=False)
    nn.init.normal_(head.weight, std=0.002)
    model.add_module(HEAD, head.to("cpu" if output.is_meta else output.device, output.dtype))
    for file in Path(folder).glob("model*.safetensors") if folder else ():
        with safe_open(file, "pt") as saved:
            if f"{HEAD}.weight" in set(saved.keys()):
                head.load_state_dict({"weight": saved.get_tensor(f"{HEAD}.weight")})
                return True
    return False


@dataclass(frozen=True)
class ChoiceCollator:
    pad_token_id: int
    #: For a backend that wants few shapes. The Trainer's own padding serves only examples with one text.
    padding: Padding

    def __call__(self, examples: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
        length = self.padding.bucket(max(len(ids) for example in examples for ids in example["input_ids"]))

        def padded(choices: list[list[list[int]]], filler: int) -> torch.Tensor:
            return torch.tensor([[ids + [filler] * (length - len(ids)) for ids in example] for example in choices])

        choices = [example["input_ids"] for example in examples]
        return {
            "input_ids": padded(choices, self.pad_token_id),
            "attention_mask": padded([[[1] * len(ids) for ids in example] for example in choices], 0),
            "targets": padded([[example["targets"]] for example in examples], IGNORED),
            "labels": torch.zeros(len(examples), dtype=torch.long),
        }


def choice_metrics(prediction: EvalPrediction) -> dict[str, float]:
    scores, surprise, tokens = (np.asarray(part, dtype=np.float64) for part in prediction.predictions)
    return {
        "perplexity": float(np.exp(surprise.sum() / tokens.sum())),
        # A tie is wrong, or a head that says nothing would always be right.
        "choice_accuracy": float(np.mean(scores[:, 0] > scores[:, 1:].max(1))),
    }
