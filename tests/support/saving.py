"""A small run with dropout and AdamW that saves after every step."""

from pathlib import Path

from support.tasks import CLASSIFY
from support.trainers import ADAMW, build, extended

ROWS = CLASSIFY.rows(14)
SAVING = {**ADAMW, "num_train_epochs": 2, "save_strategy": "steps", "save_steps": 1}


def trainer_for(settings=None, seed=0, dropout=0.1, rows=ROWS, **keywords):
    args = extended(**{**SAVING, **(settings or {})})
    return build(CLASSIFY.model("bert", dropout, seed), args, rows, eval_dataset=ROWS, **keywords)


def checkpoints(folder="out"):
    return sorted(path.name for path in Path(folder).iterdir())


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
