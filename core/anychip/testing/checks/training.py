"""Checks of complete Trainer runs, against a plain loop on the CPU."""

from collections.abc import Mapping

from anychip import discovery
from anychip.testing.checks import TOLERANCE, CheckJob, Skip, require
from anychip.testing.checks.tiny_models import FAMILIES, tiny_batch, tiny_model
from anychip.testing.checks.tiny_runs import ADAMW, SGD, STEPS, distance, train, train_plainly, weights_of


def training(job: CheckJob) -> str:
    errors = []
    for family in FAMILIES:
        trainer = train(job.runtime(), tiny_model(family), job.folder / family, SGD)
        start, expected = weights_of(tiny_model(family)), train_plainly(tiny_model(family))
        errors.append(distance(weights_of(expected, job.folder / family), weights_of(expected), start))
        require(errors[-1] < TOLERANCE, f"{family}: after {STEPS} steps the saved weights are off by {errors[-1]:.1%}")
        loss, wanted = trainer.evaluate()["eval_loss"], expected.eval()(**tiny_batch(family)).loss.item()
        require(
            abs(loss - wanted) < TOLERANCE * wanted, f"{family}: the evaluation loss is {loss:.4f}, not {wanted:.4f}"
        )
    return f"{STEPS} steps of {' and '.join(FAMILIES)} end within {max(errors):.0e} of the CPU's, and evaluate alike"


def _resumed_distance(job: CheckJob, elsewhere: Mapping[str, object], dropout: float) -> float:
    first, second, model = job.folder / "first", job.folder / "second", tiny_model("bert", dropout)
    train(job.runtime(), model, first, ADAMW)
    train(job.runtime(**elsewhere), tiny_model("bert", dropout), second, ADAMW, resume=first / "checkpoint-2")
    return distance(*(weights_of(model, folder) for folder in (second, first, first / "checkpoint-2")))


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
