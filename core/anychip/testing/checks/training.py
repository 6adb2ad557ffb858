"""Checks of complete Trainer runs, against a plain loop on the CPU."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils import parameters_to_vector
from transformers import PreTrainedModel

from anychip import discovery
from anychip.runtime import Runtime
from anychip.testing.checks import TOLERANCE, CheckJob, Skip, require
from anychip.testing.checks.tiny_models import FAMILIES, tiny_batch, tiny_model
from anychip.trainer import Trainer, TrainingArguments

_STEPS = 3
_RATE = 0.1
_SGD = {"optim": "sgd", "learning_rate": _RATE, "lr_scheduler_type": "constant"}
# With its usual epsilon, Adam turns the rounding error in a zero gradient into a full-sized step.
_ADAMW = {"optim": "adamw_torch", "learning_rate": 0.01, "adam_epsilon": 1e-3, "save_strategy": "steps"}


def _train(
    runtime: Runtime, model: PreTrainedModel, folder: Path, settings: Mapping[str, object], resume: Path | None = None
) -> Trainer:
    """Train and save. Each step takes all eight examples, in two micro-batches, so their order does not matter."""
    batch = tiny_batch(model.config.model_type)
    examples: Any = [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]
    common: dict[str, Any] = {"per_device_train_batch_size": 4, "effective_batch_size": 8, "save_strategy": "no"}
    common.update(max_steps=_STEPS, save_steps=2, max_grad_norm=1.0, report_to="none", disable_tqdm=True)
    args = TrainingArguments(str(folder), **{**common, **settings})
    trainer = Trainer(model, args, train_dataset=examples, eval_dataset=examples, runtime=runtime)
    trainer.train(resume)
    trainer.save_model()
    return trainer


def _weights(model: PreTrainedModel, saved_in: Path | None = None) -> torch.Tensor:
    return parameters_to_vector((type(model).from_pretrained(saved_in) if saved_in else model).parameters()).detach()


def _distance(found: torch.Tensor, expected: torch.Tensor, start: torch.Tensor) -> float:
    """Return the weights' error, as a fraction of the distance that they should have moved."""
    return float((found - expected).norm() / (expected - start).norm())


def training(job: CheckJob) -> str:
    errors = []
    for family in FAMILIES:
        expected, batch = tiny_model(family), tiny_batch(family)
        start, optimizer = _weights(expected), torch.optim.SGD(expected.parameters(), _RATE)
        for _ in range(_STEPS):
            expected(**batch).loss.backward()
            torch.nn.utils.clip_grad_norm_(expected.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        trainer = _train(job.runtime(), tiny_model(family), job.folder / family, _SGD)
        errors.append(_distance(_weights(expected, job.folder / family), _weights(expected), start))
        require(errors[-1] < TOLERANCE, f"{family}: after {_STEPS} steps the saved weights are off by {errors[-1]:.1%}")
        loss, wanted = trainer.evaluate()["eval_loss"], expected.eval()(**batch).loss.item()
        require(
            abs(loss - wanted) < TOLERANCE * wanted, f"{family}: the evaluation loss is {loss:.4f}, not {wanted:.4f}"
        )
    return f"{_STEPS} steps of {' and '.join(FAMILIES)} end within {max(errors):.0e} of the CPU's, and evaluate alike"


def _resumed_distance(job: CheckJob, elsewhere: Mapping[str, object], dropout: float) -> float:
    first, second, model = job.folder / "first", job.folder / "second", tiny_model("bert", dropout)
    _train(job.runtime(), model, first, _ADAMW)
    _train(job.runtime(**elsewhere), tiny_model("bert", dropout), second, _ADAMW, resume=first / "checkpoint-2")
    return _distance(*(_weights(model, folder) for folder in (second, first, first / "checkpoint-2")))


def resume(job: CheckJob) -> str:
    error = _resumed_distance(job, {}, dropout=0.2)
    require(error < TOLERANCE, f"a resumed run with dropout is {error:.1%} from one that never stopped")
    return "a resumed run with dropout ends as one that never stopped"


def resume_on_cpu(job: CheckJob) -> str:
    if not any(info.name == "cpu" and info.available for info in discovery.backends()):
        raise Skip("needs the cpu backend, which is not loaded")
    error = _resumed_distance(job, {"backend": "cpu", "backend_options": {}}, dropout=0.0)
    require(error < TOLERANCE, f"its checkpoint, resumed on the CPU, is {error:.1%} from a run that never stopped")
    return f"its checkpoint goes on, on the CPU, to within {error:.0e}"
