"""An ordinary Trainer script. Only the import of `Trainer` is anychip's."""

import csv
from pathlib import Path

from transformers import AutoModelForSequenceClassification, AutoTokenizer, TrainingArguments, set_seed

from anychip import Trainer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LABELS = ["account", "billing", "bug", "delivery", "returns"]

set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(MODEL)


def read(name):
    with (Path(__file__).parent / "data" / name).open(encoding="utf-8") as file:
        return [{**tokenizer(row["text"]), "label": LABELS.index(row["label"])} for row in csv.DictReader(file)]


trainer = Trainer(
    model=AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=len(LABELS)),
    args=TrainingArguments("runs/one-import", learning_rate=2e-4, eval_strategy="epoch", report_to="none"),
    train_dataset=read("tickets-train.csv"),
    eval_dataset=read("tickets-eval.csv"),
    processing_class=tokenizer,
    compute_metrics=lambda output: {"accuracy": (output.predictions.argmax(-1) == output.label_ids).mean()},
)
trainer.train()
trainer.save_model()
