"""The Trainer that a recipe builds. Its loss and its steps are the stock ones."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from transformers.trainer_utils import EvalLoopOutput

from anychip.attributes import replaced
from anychip.recipes.optimizers import cyclical_schedule
from anychip.recipes.saved_adapter import ADAPTER, BaseSettings
from anychip.trainer import Trainer


class RecipeTrainer(Trainer):
    cyclical = False
    #: The evaluation loss is a mean over tokens, whose exponent is the perplexity.
    reports_perplexity = False
    #: Saved beside each adapter, if adapters are trained.
    base_settings: BaseSettings | None = None
    #: Called when the final adapter has been saved, to bring the output folder's model in line with it.
    after_final_adapter: Callable[[], None]
    _resume_is_marked = False

    def save_model(self, output_dir: str | os.PathLike[str] | None = None, _internal_call: bool = False) -> None:
        if self.base_settings is None:
            super().save_model(output_dir, _internal_call)
        elif output_dir is None and self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save")  # It saves first.
        else:
            folder = Path(output_dir or Path(str(self.args.output_dir), ADAPTER))
            super().save_model(folder, _internal_call=True)
            if self.args.should_save and self._has_results:
                self.base_settings.write(folder)
            if output_dir is None:
                self.after_final_adapter()

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Mark the first log of training after a resume, for the curves."""
        if "learning_rate" in logs and (step := self._resume_changes.step) is not None and not self._resume_is_marked:
            logs, self._resume_is_marked = {**logs, "resumed_from_step": step}, True
        super().log(logs, start_time)

    def choose_layout(self) -> None:
        self._choose_layout()

    def changed_on_resume(self) -> dict[str, bool]:
        return self._resume_changes.arguments

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if not self.cyclical:
            return super().create_scheduler(num_training_steps, optimizer)
        warmup, options = self.args.get_warmup_steps(num_training_steps), self.args.lr_scheduler_kwargs
        options = options if isinstance(options, dict) else {}
        optimizer = self.optimizer if optimizer is None else optimizer
        self.lr_scheduler = cyclical_schedule(optimizer, num_training_steps, warmup, options)
        return self.lr_scheduler

    def evaluation_loop(self, *args: Any, **keywords: Any) -> EvalLoopOutput:
        # Without smoothing, so that runs with and without it can be compared.
        with replaced(self, label_smoother=None):
            output = super().evaluation_loop(*args, **keywords)
        if self.reports_perplexity and output.metrics and "eval_loss" in output.metrics:
            with np.errstate(over="ignore"):
                output.metrics["eval_perplexity"] = float(np.exp(output.metrics["eval_loss"]))
        return output
