"""A small run with dropout and AdamW that saves after every step."""

from pathlib import Path
from unittest import mock

import torch

from anychip.checkpoints import files, parts
from support.tasks import CLASSIFY
from support.trainers import ADAMW, build, extended

ROWS = CLASSIFY.rows(14)
SAVING = {**ADAMW, "num_train_epochs": 2, "save_strategy": "steps", "save_steps": 1}


def trainer_for(settings=None, seed=0, dropout=0.1, rows=ROWS, **keywords):
    args = extended(**{**SAVING, **(settings or {})})
    return build(CLASSIFY.model("bert", dropout, seed), args, rows, eval_dataset=ROWS, **keywords)


def checkpoints(folder="out"):
    return sorted(path.name for path in Path(folder).iterdir())


def in_small_parts(largest=parts.LARGEST_PART):
    """Lets a tiny model be written in parts, as a large one is."""
    return mock.patch.multiple(parts, SMALLEST_PART=1, LARGEST_PART=largest)


def assert_same_state(actual, expected):
    """Two checkpoints have the same files of weights and of the optimizer's state, with the same contents."""

    def state_in(folder):
        paths = (*Path(folder).glob("*.safetensors"), *Path(folder).glob("optimizer*.pt"))
        loaded = {path.name: files.load(path) for path in paths}
        return {name: each.get("state", each) for name, each in loaded.items()}

    assert state_in(expected)
    torch.testing.assert_close(state_in(actual), state_in(expected), rtol=0, atol=0)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
