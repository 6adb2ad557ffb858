"""A run that is resumed with other settings or data, or that had already ended."""

import pytest
import transformers

from anychip import AnychipError
from support.oracle import assert_same_weights
from support.saving import ROWS, trainer_for
from support.tasks import CLASSIFY, Stream
from support.trainers import logged

pytestmark = pytest.mark.filterwarnings("ignore:On resuming")

EVALUATING = {"eval_strategy": "steps", "load_best_model_at_end": True}


def test_changes_are_reported_with_the_value_in_force():
    whole = trainer_for({"max_steps": 6, "lr_scheduler_type": "constant"})
    whole.train()
    changed = {"learning_rate": 0.5, "seed": 7, "max_steps": 8, "lr_scheduler_type": "constant", "output_dir": "new"}
    with pytest.warns(UserWarning) as caught:
        trainer_for(changed).train("out/checkpoint-2")
    assert [str(warning.message) for warning in caught if "On resuming" in str(warning.message)] == [
        "On resuming, learning_rate was 0.01 in the checkpoint and is 0.5 now. In force: 0.01.",
        "On resuming, seed was 42 in the checkpoint and is 7 now. In force: 42.",
        "On resuming, max_steps was 6 in the checkpoint and is 8 now. In force: 8.",
    ]
    assert_same_weights(type(whole.model).from_pretrained("new/checkpoint-6"), whole.model, 0)
    for rows, message in [(ROWS[:-1], "had 14 examples and has 13"), (ROWS[::-1], "has other examples")]:
        with pytest.warns(UserWarning, match=f"training set {message} now. In force: the new set, after its first 8"):
            trainer_for({"save_strategy": "no", "max_steps": 3}, rows=rows).train("out/checkpoint-2")
    with pytest.raises(AnychipError, match="optimizer is AdamW, and this one is SGD"):
        trainer_for({"optim": "sgd"}).train("out/checkpoint-2")


def test_a_run_that_is_made_longer_follows_the_new_schedule_at_once():
    trainer_for({"max_steps": 1}).train()
    longer = trainer_for({"max_steps": 2})
    longer.train(True)
    assert logged(longer, "learning_rate") == [0.01, 0.005]


def test_a_larger_set_still_gets_all_its_steps():
    trainer_for({"max_steps": 9}).train()
    for step in (8, 9):
        resumed = trainer_for({"max_steps": 10, "overwrite_output_dir": True}, rows=CLASSIFY.rows(80))
        resumed.train(f"out/checkpoint-{step}")
        assert resumed.state.global_step == 10


def test_a_schedules_floor_follows_the_rate_in_force():
    cosine = {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr": 1e-3}, "max_steps": 4}
    whole, resumed = trainer_for(cosine), trainer_for({**cosine, "learning_rate": 1e-4})
    whole.train()
    resumed.train("out/checkpoint-1")
    assert logged(resumed, "learning_rate") == logged(whole, "learning_rate")


@pytest.mark.parametrize(
    ("before", "after", "rates"),
    [("reduce_lr_on_plateau", "linear", [0.005, 0.0025]), ("linear", "reduce_lr_on_plateau", [0.01, 0.01])],
)
def test_another_kind_of_schedule_takes_over(before, after, rates):
    first, second = (trainer_for({**EVALUATING, "max_steps": 4, "lr_scheduler_type": k}) for k in (before, after))
    first.train()
    second.train("out/checkpoint-2")
    assert logged(second, "learning_rate")[2:] == pytest.approx(rates)


def test_another_metric_is_not_compared_with_the_old_ones_best():
    scores = iter([0, 0.2, 0.1])
    keywords = {"compute_metrics": lambda _: {"score": next(scores)}}
    trainer_for({**EVALUATING, "max_steps": 1}, **keywords).train()
    resumed = trainer_for({**EVALUATING, "max_steps": 3, "metric_for_best_model": "score"}, **keywords)
    resumed.train(True)
    assert (resumed.state.best_metric, resumed.state.best_model_checkpoint) == (0.2, "out/checkpoint-2")


def test_a_stream_that_other_workers_read_is_reported():
    trainer_for({"max_steps": 1}, rows=Stream(ROWS)).train()
    workers = {"max_steps": 2, "dataloader_num_workers": 2, "dataloader_pin_memory": False}
    with pytest.warns(UserWarning, match="dataloader_num_workers was 0.*may repeat or miss examples"):
        trainer_for(workers, rows=Stream(ROWS)).train(True)


def test_a_run_that_stopped_early_stays_stopped():
    def start():
        best = {"metric_for_best_model": "score", "restore_callback_states_from_checkpoint": True}
        keywords = {"compute_metrics": lambda _: {"score": 1}, "callbacks": [transformers.EarlyStoppingCallback(3)]}
        return trainer_for({**EVALUATING, **best, "eval_on_start": True}, **keywords)

    whole, midway, ended = start(), start(), start()
    whole.train()
    with pytest.warns(UserWarning, match="stopped early"):
        ended.train("auto")
    midway.train("out/checkpoint-1")
    assert whole.state.global_step == midway.state.global_step == ended.state.global_step == 4
    assert logged(midway, "eval_score") == logged(whole, "eval_score")
