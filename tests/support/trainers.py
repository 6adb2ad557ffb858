"""Builds quiet Trainers that train as the oracle does unless told otherwise."""

import transformers

import anychip
from support.oracle import LEARNING_RATE
from support.tasks import collate

LIKE_THE_ORACLE = {
    "output_dir": "out",
    "optim": "sgd",
    "learning_rate": LEARNING_RATE,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0.0,
    "num_train_epochs": 1,
    "per_device_train_batch_size": 4,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}
ADAMW = {"optim": "adamw_torch_fused", "learning_rate": 0.01, "lr_scheduler_type": "linear", "max_grad_norm": 1.0}


def plain(**changes):
    return transformers.TrainingArguments(**{**LIKE_THE_ORACLE, **changes})


def extended(**changes):
    return anychip.TrainingArguments(**{**LIKE_THE_ORACLE, **changes})


def build(model, args, rows=None, cls=None, **keywords):
    trainer = (cls or anychip.Trainer)(model, args, train_dataset=rows, **{"data_collator": collate, **keywords})
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def logged(trainer, name="loss"):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


class Recording:
    """A collator that notes the data set's examples, but not the tensors that a probe of its padding gives it."""

    def __init__(self):
        self.rows = []

    def __call__(self, rows):
        self.rows += [tuple(row["input_ids"]) for row in rows if isinstance(row["input_ids"], list)]
        return collate(rows)


class Events(transformers.TrainerCallback):
    """Notes every event, with the step and the epoch."""

    def __init__(self):
        self.seen = []

    def __getattribute__(self, name):
        if name.startswith("on_"):
            return lambda args, state, control, **_: self.seen.append((name, state.global_step, state.epoch or 0))
        return super().__getattribute__(name)
