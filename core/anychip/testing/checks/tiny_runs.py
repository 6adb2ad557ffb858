"""A short run of the Trainer, and the plain loop on the CPU that it is compared with."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils import parameters_to_vector
from transformers import PreTrainedModel

from anychip.plan import Plan
from anychip.runtime import Runtime
from anychip.testing.checks.tiny_models import examples_in, tiny_batch
from anychip.trainer import Trainer, TrainingArguments

STEPS = 3
_RATE = 0.1
SGD: dict[str, Any] = {"optim": "sgd", "learning_rate": _RATE, "lr_scheduler_type": "constant"}
# With its usual epsilon, Adam turns the rounding error in a zero gradient into a full-sized step.
ADAMW = {"optim": "adamw_torch", "learning_rate": 0.01, "adam_epsilon": 1e-3, "save_strategy": "steps"}


def train(
    runtime: Runtime,
    model: PreTrainedModel,
    folder: Path,
    settings: Mapping[str, object],
    resume: Path | None = None,
    collate: Callable[..., object] | None = None,
) -> Trainer:
    """Train and save. Each step takes all eight examples, in micro-batches, so their order does not matter."""
    examples: Any = examples_in(tiny_batch(model.config.model_type))
    common: dict[str, Any] = {"per_device_train_batch_size": 4, "effective_batch_size": 8, "save_strategy": "no"}
    common.update(max_steps=STEPS, save_steps=2, max_grad_norm=1.0, report_to="none", disable_tqdm=True)
    args = TrainingArguments(str(folder), **{**common, **settings})
    trainer = Trainer(model, args, collate, examples, examples, runtime=runtime)
    trainer.train(resume)
    trainer.save_model()
    return trainer


def train_plainly(model: PreTrainedModel, steps: int = STEPS, rate: float = _RATE) -> PreTrainedModel:
    """Do on the CPU what `train` should do with SGD."""
    batch, optimizer = tiny_batch(model.config.model_type), torch.optim.SGD(model.parameters(), rate)
    for _ in range(steps):
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model


def weights_of(model: PreTrainedModel, saved_in: Path | None = None) -> torch.Tensor:
    found = type(model).from_pretrained(saved_in) if saved_in else model
    return parameters_to_vector(found.parameters()).detach().float()


def distance(found: torch.Tensor, expected: torch.Tensor, start: torch.Tensor) -> float:
    """Return the weights' error, as a fraction of the distance that they should have moved."""
    return float((found - expected).norm() / (expected - start).norm())


def speedups_used(plan: Plan) -> list[str]:
    used = (topic for topic, decision in plan.items() if decision.value == "used")
    return [topic.removeprefix("speed-up ") for topic in used if topic.startswith("speed-up ")]
