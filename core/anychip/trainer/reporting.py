"""Gives the plan to the trackers that the stock callbacks report metrics to."""

import re
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers.integrations import MLflowCallback, TensorBoardCallback  # type: ignore[attr-defined]

from anychip.plan import Plan

# What every MLflow store takes in a tag.
_LONGEST_TAG = 5000


def direct_tensorboard(callbacks: Iterable[Any], folder: str | None) -> None:
    """transformers 5 has no `logging_dir`."""
    for callback in callbacks:
        if isinstance(callback, TensorBoardCallback) and folder:
            callback.logging_dir = str(Path(folder).expanduser())


def report_plan(plan: Plan, callbacks: Iterable[Any], step: int) -> None:
    """Called in one process, once in each run."""
    for callback in callbacks:
        if isinstance(callback, TensorBoardCallback) and callback.tb_writer is not None:
            # Indented, Markdown shows it as it is.
            callback.tb_writer.add_text("plan", textwrap.indent(str(plan), "    "), step)
        elif isinstance(callback, MLflowCallback):
            _tag_run(plan)


def _tag_run(plan: Plan) -> None:
    """Tags, since a parameter cannot change when the run is resumed on other hardware."""
    import mlflow

    tags = {"anychip." + re.sub(r"[^\w.-]+", "_", topic): str(made.value) for topic, made in plan.items()}
    mlflow.set_tags({name: text[:_LONGEST_TAG] for name, text in {**tags, "anychip.plan": str(plan)}.items()})
