"""The model and the data that the scripts in this folder share."""

from pathlib import Path

from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, set_seed

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LABELS = ["account", "billing", "bug", "delivery", "returns"]

tokenizer = AutoTokenizer.from_pretrained(MODEL)


def new_model():
    set_seed(0)
    return AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=len(LABELS))


def read(split):
    rows = Dataset.from_csv(str(Path(__file__).parents[1] / "data" / f"tickets-{split}.csv"))
    numbered = rows.map(lambda row: {**tokenizer(row["text"]), "labels": LABELS.index(row["label"])})
    return numbered.remove_columns(["text", "label"])


def accuracy(output):
    return {"accuracy": (output.predictions.argmax(-1) == output.label_ids).mean()}
