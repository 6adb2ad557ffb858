"""The Trainer and its arguments."""

from anychip.trainer.adapting import adapt
from anychip.trainer.trainer import Trainer
from anychip.trainer.training_arguments import TrainingArguments

__all__ = ["Trainer", "TrainingArguments", "adapt"]
