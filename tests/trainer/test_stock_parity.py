"""In one process and without accumulation, changing the import changes nothing."""

import inspect

import datasets
import pytest
import torch
import transformers

import anychip
from support.oracle import assert_same_weights
from support.tasks import CLASSIFY, MASKED, TRANSLATE, SizedStream, Stream, collate
from support.trainers import ADAMW, Events, Recording, build, logged, plain

ROWS = CLASSIFY.rows(14)
BEST = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
GROUPED = (
    {"train_sampling_strategy": "group_by_length"}
    if hasattr(transformers.TrainingArguments, "train_sampling_strategy")
    else {"group_by_length": True}
)


def both(settings, model=lambda: CLASSIFY.model("bert", 0.1), rows=ROWS, callbacks=list, **keywords):
    """Trains with AdamW and dropout under each Trainer, compares them, and returns ours."""
    runs = []
    for cls in (transformers.Trainer, anychip.Trainer):
        events, recording = Events(), Recording()
        args = plain(**{**ADAMW, "num_train_epochs": 3, "output_dir": cls.__module__, **settings})
        given = {"data_collator": recording, "eval_dataset": CLASSIFY.rows(16, seed=1), **keywords}
        trainer = build(model(), args, rows, cls, callbacks=[events, *callbacks()], **given)
        trainer.train()
        runs.append((trainer, events.seen, recording.rows))
    (stock, stock_events, stock_rows), (ours, our_events, our_rows) = runs
    assert our_rows == stock_rows
    assert our_events == stock_events
    assert_same_weights(ours.model, stock.model, 0)
    for name in ("loss", "learning_rate", "grad_norm", "eval_loss", "train_loss", "total_flos"):
        rounding = 5.1e-5 if name == "loss" else 0  # transformers 4.57 logs it to four places.
        assert logged(ours, name) == pytest.approx(logged(stock, name), rel=1e-5, abs=rounding), name
    assert ours.state.best_global_step == stock.state.best_global_step
    return ours


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"eval_strategy": "steps", "eval_steps": 3, "save_strategy": "steps", "save_steps": 6, "logging_steps": 2},
        {**BEST, "logging_strategy": "epoch", "eval_on_start": True},
        {"max_steps": 6, "warmup_steps": 2, "weight_decay": 0.1},
        {"num_train_epochs": 1.5, "data_seed": 7, "dataloader_drop_last": True},
        {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0}, "eval_strategy": "epoch"},
        {"label_smoothing_factor": 0.1, "neftune_noise_alpha": 5.0},
        {"gradient_checkpointing": True},
        {"accelerator_config": {"use_seedable_sampler": False}},
        GROUPED,
    ],
    ids=lambda settings: ",".join(settings),
)
def test_rows_events_logs_and_weights(settings):
    both(settings)


def test_bf16():
    ours = both({"bf16": True, "use_cpu": True})
    assert ours.runtime.precision == "bf16"


def test_a_sequence_to_sequence_model():
    both({}, lambda: TRANSLATE.model("t5", 0.1), TRANSLATE.rows(10))


@pytest.mark.parametrize("stream", [Stream(ROWS), SizedStream(ROWS)], ids=["unsized", "sized"])
def test_streams(stream):
    both({"max_steps": 10}, rows=stream)


def test_hugging_face_data_sets():
    table = datasets.Dataset.from_list([{**row, "unused": "text"} for row in ROWS])
    both({}, rows=table)
    both({"max_steps": 10}, rows=table.to_iterable_dataset(2).shuffle(seed=1, buffer_size=5))


def test_a_collator_that_draws_random_numbers():
    def masking(rows):
        batch = collate(rows)
        return {**batch, "input_ids": batch["input_ids"] * (torch.rand(batch["input_ids"].shape) > 0.2)}

    both({"num_train_epochs": 2}, lambda: MASKED.model("bert", 0.1), MASKED.rows(10), data_collator=masking)


def test_early_stopping_and_the_best_model():
    ours = both({**BEST, "num_train_epochs": 20}, callbacks=lambda: [transformers.EarlyStoppingCallback(2)])
    assert ours.state.global_step == ours.state.best_global_step + 8
    assert ours.evaluate()["eval_loss"] == pytest.approx(ours.state.best_metric)


def test_a_callback_ends_an_epoch_early():
    class Cut(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_epoch_stop = state.global_step == 2

    assert both({}, callbacks=lambda: [Cut]).state.global_step == 10


def test_model_init_and_training_twice():
    both({}, lambda: None, model_init=lambda: CLASSIFY.model("bert", 0.1))
    trainers = []
    for cls in (transformers.Trainer, None):
        trainers.append(build(CLASSIFY.model("bert"), plain(**ADAMW), ROWS, cls))
        trainers[-1].train()
        trainers[-1].train()
    assert_same_weights(trainers[1].model, trainers[0].model, 0)


def test_the_constructor_is_the_stock_one_with_two_more_keywords():
    ours, stock = (list(inspect.signature(cls).parameters) for cls in (anychip.Trainer, transformers.Trainer))
    assert ours == [*stock, "runtime", "tokenizer"]
