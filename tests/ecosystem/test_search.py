import optuna
import pytest
import transformers

from support.tasks import CLASSIFY
from support.trainers import build, extended, plain

ROWS = CLASSIFY.rows(12)


def searcher(args, cls=None):
    return build(None, args, ROWS, cls, eval_dataset=ROWS, model_init=lambda: CLASSIFY.model("bert", 0.1))


@pytest.mark.usefixtures("without_speedups")
def test_optuna_finds_what_it_finds_with_the_stock_trainer(tmp_path):
    def space(trial):
        return {
            "learning_rate": trial.suggest_float("learning_rate", 1e-3, 1, log=True),
            "per_device_train_batch_size": trial.suggest_categorical("per_device_train_batch_size", [3, 6]),
            "seed": trial.suggest_int("seed", 1, 9),
        }

    found = []
    for folder, cls in {"stock": transformers.Trainer, "ours": None}.items():
        trainer = searcher(plain(output_dir=folder, save_strategy="epoch"), cls)
        sampler = optuna.samplers.RandomSampler(0)
        found.append(trainer.hyperparameter_search(space, n_trials=2, backend="optuna", sampler=sampler))
    assert (found[1].run_id, found[1].hyperparameters) == (found[0].run_id, found[0].hyperparameters)
    assert found[1].objective == pytest.approx(found[0].objective)
    assert [path.parent.name for path in sorted(tmp_path.glob("ours/*/checkpoint-*"))] == ["run-0", "run-1"]


def test_a_trial_may_set_our_keywords_and_removed_ones():
    trainer = searcher(extended(lr_scheduler_type="constant_with_warmup"))
    space = {"warmup_ratio": 0.5, "effective_batch_size": 3, "precision": "bf16"}
    trainer.hyperparameter_search(lambda trial: space, n_trials=1, backend="optuna")
    rates = [entry["learning_rate"] for entry in trainer.state.log_history if "learning_rate" in entry]
    assert rates == pytest.approx([0, 0.05, 0.1, 0.1])
    assert trainer.runtime.precision == "bf16"
