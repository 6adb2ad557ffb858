"""The jobs of a report: runs as a script would make them, each in the precision that its case names."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch.nn.utils import parameters_to_vector

from anychip.checks.verification.tolerances import significant_bits, stored_bits, tolerance_for
from anychip.runtime.runtime import Runtime, engine_of
from anychip.testing.checks import CheckJob, Skip, require
from anychip.testing.checks.tiny_models import FAMILIES, pad_to_longest, tiny_batch, tiny_model
from anychip.testing.checks.tiny_runs import ADAMW, SGD, distance, speedups_used, train, train_plainly, weights_of
from anychip.trainer import Trainer

#: Loss scaling skips the first few, while it finds its level.
_STEPS = 6
_SAVED_AT = 4
#: Low enough that rounding errors do not grow from step to step.
_RATE = 0.03
_SGD: dict[str, Any] = {**SGD, "learning_rate": _RATE}
#: A run that ends nearer than this to the plain loop's has computed in fp32.
_FP32_ERROR = 1e-4


def _runtime(job: CheckJob, **changes: object) -> Runtime:
    return job.runtime(**{"precision": job.case, "verify": "auto", "speedups": None, **changes})


def _train(runtime: Runtime, model: Any, folder: Path, resume: Path | None = None, **settings: object) -> Trainer:
    """Train in micro-batches that differ in size and width."""
    sizes = {"max_steps": _STEPS, "per_device_train_batch_size": 3, "per_device_eval_batch_size": 3}
    return train(runtime, model, folder, {**sizes, **settings}, resume, pad_to_longest)


def _steps_taken(trainer: Trainer) -> int:
    summary = next(entry for entry in trainer.state.log_history if "train_loss" in entry)
    skipped = int(summary.get("skipped_steps", 0))
    allowed = _SAVED_AT if engine_of(trainer.runtime).precision.loss_scale else 0
    require(skipped <= allowed, f"{skipped} of {_STEPS} steps were skipped, since they were not finite")
    return _STEPS - skipped


def _require_close(job: CheckJob, trainer: Trainer, what: str, error: float) -> None:
    """Hold an error to what verification takes without a warning, and keep the largest for the report."""
    bits = min(significant_bits(engine_of(trainer.runtime).precision), stored_bits(trainer.model))
    limit = tolerance_for(bits).marginal
    require(error < limit, f"{what}: the error is {error:.1%}, and {limit:.1%} is the most for {bits} significant bits")
    job.figures.update(error=max(error, job.figures.get("error", 0.0)), limit=limit)


def _match_plain_loop(job: CheckJob, family: str, **changes: object) -> Trainer:
    trainer = _train(_runtime(job, **changes), tiny_model(family), job.folder / family, **_SGD)
    trainer.runtime.collectives.barrier()
    expected = train_plainly(tiny_model(family), _steps_taken(trainer), _RATE)
    error = distance(weights_of(expected, job.folder / family), weights_of(expected), weights_of(tiny_model(family)))
    _require_close(job, trainer, f"the saved weights of {family}", error)
    require(job.case == "fp32" or error > _FP32_ERROR, f"{family} trains as exactly as in fp32, so not in {job.case}")
    return trainer


def _like_the_cpu(job: CheckJob, what: str) -> str:
    return f"{what} within {job.figures['error']:.0e} of a plain loop on the CPU"


def training_job(job: CheckJob) -> str:
    for family in FAMILIES:
        _match_plain_loop(job, family, verify=True)
    return _like_the_cpu(job, f"{' and '.join(FAMILIES)} pass verification, and end")


def speedups_job(job: CheckJob) -> str:
    plans = [_match_plain_loop(job, family, speedups=True).plan for family in FAMILIES]
    if not (used := sorted({name for plan in plans for name in speedups_used(plan)})):
        raise Skip("no speed-up suits these models")
    return _like_the_cpu(job, f"with {', '.join(used)}, both models end")


def two_rank_job(job: CheckJob) -> str:
    ranks = _match_plain_loop(job, "llama").runtime.collectives.size
    return _like_the_cpu(job, f"llama on {ranks} ranks ends")


def evaluation_job(job: CheckJob) -> str:
    runtime, model, batch = _runtime(job), tiny_model("bert"), tiny_batch("bert")
    trainer = _train(runtime, model, job.folder, **_SGD, eval_strategy="steps", eval_steps=_STEPS // 2)
    square = runtime.backend.move(torch.ones(2, 2))
    require((square @ square).dtype == torch.float32, "autocast is still on after a run that evaluated")
    with torch.no_grad():
        expected = type(model).from_pretrained(job.folder)(**batch)
    loss = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry][-1]
    _require_close(job, trainer, "the last evaluation's loss", abs(loss / expected.loss.item() - 1))
    logits = torch.as_tensor(trainer.predict(trainer.eval_dataset).predictions)  # type: ignore[arg-type]
    _require_close(job, trainer, "the predictions", float((logits - expected.logits).norm() / expected.logits.norm()))
    return f"the loss during training and the predictions after it are within {job.figures['error']:.0e} of the CPU's"


def _resume(job: CheckJob, build: Callable[[], Any]) -> None:
    first, second = job.folder / "first", job.folder / "second"
    checkpoint = first / f"checkpoint-{_SAVED_AT}"
    settings: dict[str, Any] = {**ADAMW, "save_steps": _SAVED_AT}
    del settings["optim"]  # The default one is fused where the backend allows.
    _steps_taken(_train(_runtime(job), build(), first, **settings))
    trainer = _train(_runtime(job), model := build(), second, checkpoint, **settings)
    error = distance(*(weights_of(model, folder) for folder in (second, first, checkpoint)))
    _require_close(job, trainer, "the resumed run's weights", error)


def resume_job(job: CheckJob) -> str:
    _resume(job, lambda: tiny_model("bert", dropout=0.2))
    return f"a resumed run with dropout ends within {job.figures['error']:.0e} of one that never stopped"


def lora_job(job: CheckJob) -> str:
    if find_spec("peft") is None:
        raise Skip("needs peft, which is not installed")
    peft = import_module("peft")

    def adapted() -> Any:
        # By default one factor starts at zero, and the other then gets no gradient.
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(tiny_model("llama"), config)

    trainer = _train(_runtime(job), adapted(), job.folder, **_SGD)
    saved = load_file(job.folder / "adapter_model.safetensors")
    expected, start = map(
        peft.get_peft_model_state_dict, (train_plainly(adapted(), _steps_taken(trainer), _RATE), adapted())
    )
    error = distance(*(parameters_to_vector(each[name] for name in expected) for each in (saved, expected, start)))
    _require_close(job, trainer, "the saved adapter", error)
    return _like_the_cpu(job, "the saved adapter is")


def bf16_weights_job(job: CheckJob) -> str:
    """Judge by the loss, since much of each weight's update may round away."""

    def stored() -> Any:
        return tiny_model("bert").to(torch.bfloat16)

    def loss_of(model: Any) -> float:
        return float(model.float().eval()(**tiny_batch("bert")).loss.item())

    trainer = _train(_runtime(job), model := stored(), job.folder / "trained", **SGD)
    kinds = {weight.dtype for weight in load_file(job.folder / "trained" / "model.safetensors").values()}
    require(kinds == {torch.bfloat16}, f"weights that were loaded in bf16 are saved in {kinds}")
    before, found = loss_of(stored()), loss_of(type(model).from_pretrained(job.folder / "trained"))
    expected = loss_of(train_plainly(stored().float(), _steps_taken(trainer)))
    _require_close(job, trainer, "the fall of the loss", abs(found - expected) / (before - expected))
    _resume(job, stored)
    return f"the loss falls from {before:.2f} to {found:.2f}, and to {expected:.2f} with fp32 weights; it resumes"
