"""What `anychip train` is to do, beside the training arguments."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass
class Job:
    task: Literal["text-classification"] = field(metadata={"help": "What to train."})
    model: str = field(metadata={"help": "A model's name on the Hugging Face Hub, or its folder."})
    train_file: str = field(metadata={"help": "The training rows: CSV, TSV, JSON or JSON Lines."})
    eval_file: str | None = field(default=None, metadata={"help": "The rows to evaluate on after training."})
    text_column: str = field(default="text", metadata={"help": "The column with the text."})
    label_column: str = field(default="label", metadata={"help": "The column with the name of the class."})
