"""Shows a run's plan on the terminal, and gives it to the trackers that the stock callbacks report metrics to."""

import logging
import re
import sys
import textwrap
from collections.abc import Iterable
from pathlib import Path

from tqdm.auto import tqdm
from transformers import TrainerCallback
from transformers.integrations import MLflowCallback, TensorBoardCallback  # type: ignore[attr-defined]

from anychip.batching.step_layout import StepLayout
from anychip.batching.steps import length
from anychip.plan import Plan
from anychip.trainer.compat.base_trainer import BaseTrainer

# What every MLflow store takes in a tag.
_LONGEST_TAG = 5000


class PlanPrinter:
    def __init__(self, plan: Plan, quiet: bool) -> None:
        self._plan, self._quiet = plan, quiet
        self._shown = Plan()

    def show_news(self) -> None:
        """Print the decisions that have not been shown yet."""
        news = Plan()
        for topic, made in self._plan.items():
            if self._shown.get(topic) != made:
                news.record(topic, made.value, made.reason)
                self._shown.record(topic, made.value, made.reason)
        if (table := str(news)) and not self._quiet:
            tqdm.write(table, file=sys.stderr)


def log_start(trainer: BaseTrainer, layout: StepLayout) -> None:
    """Log the run's sizes where the stock Trainer does, under the labels that people search their logs for."""
    sizes = {
        "Num examples": length(trainer.train_dataset) or layout.step_size * trainer.state.max_steps,
        "Num Epochs": trainer.state.num_train_epochs,
        "Instantaneous batch size per device": layout.micro_batch_size,
        "Total train batch size (w. parallel, distributed & accumulation)": layout.step_size,
        "Gradient Accumulation steps": layout.accumulation,
        "Total optimization steps": trainer.state.max_steps,
        "Number of trainable parameters": trainer.get_num_trainable_parameters(),
    }
    for line in ("***** Running training *****", *(f"  {label} = {size:,}" for label, size in sizes.items())):
        logging.getLogger("transformers.trainer").info(line)


def direct_tensorboard(callbacks: Iterable[TrainerCallback], folder: str | None) -> None:
    """Have TensorBoard write to `logging_dir`, which transformers 5 no longer has."""
    for callback in callbacks:
        if isinstance(callback, TensorBoardCallback) and folder:
            callback.logging_dir = str(Path(folder).expanduser())


def report_plan(plan: Plan, callbacks: Iterable[TrainerCallback], step: int) -> None:
    """Called on one rank, once in each run."""
    for callback in callbacks:
        if isinstance(callback, TensorBoardCallback) and callback.tb_writer is not None:
            # Indented, Markdown shows it as it is.
            callback.tb_writer.add_text("plan", textwrap.indent(str(plan), "    "), step)
        elif isinstance(callback, MLflowCallback):
            _tag_run(plan)


def _tag_run(plan: Plan) -> None:
    """Use tags, since a parameter cannot change when the run is resumed on other hardware."""
    import mlflow

    tags = {"anychip." + re.sub(r"[^\w.-]+", "_", topic): str(made.value) for topic, made in plan.items()}
    mlflow.set_tags({name: text[:_LONGEST_TAG] for name, text in {**tags, "anychip.plan": str(plan)}.items()})
