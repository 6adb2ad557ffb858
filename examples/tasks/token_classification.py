"""Tags the people and cities in made-up sentences. A script for the stock Trainer:

anychip run examples/tasks/token_classification.py [MODEL]
"""

import sys
from itertools import product

from datasets import Dataset
from transformers import (
    AutoModelForTokenClassification,
    AutoTokenizer,
    DataCollatorForTokenClassification,
    Trainer,
    TrainingArguments,
    set_seed,
)

MODEL = sys.argv[1] if len(sys.argv) > 1 else "sentence-transformers/all-MiniLM-L6-v2"
TAGS = ["O", "PERSON", "CITY"]
SENTENCES = ["Send it to PERSON in CITY", "PERSON has moved to CITY", "Our shop in CITY will call PERSON today"]

set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(MODEL)


def encode(sentence, person, city):
    tags = [TAGS.index(word) if word in TAGS else 0 for word in sentence.split()]
    encoded = tokenizer(sentence.replace("PERSON", person).replace("CITY", city).split(), is_split_into_words=True)
    return {**encoded, "labels": [-100 if word is None else tags[word] for word in encoded.word_ids()]}


def examples(people, cities):
    return Dataset.from_list([encode(*parts) for parts in product(SENTENCES, people, cities)])


def accuracy(output):
    return {"accuracy": (output.predictions.argmax(-1) == output.label_ids)[output.label_ids != -100].mean()}


trainer = Trainer(
    model=AutoModelForTokenClassification.from_pretrained(MODEL, id2label=dict(enumerate(TAGS))),
    args=TrainingArguments("runs/token-classification", learning_rate=3e-4, eval_strategy="epoch", eval_on_start=True),
    train_dataset=examples(["Mira", "Tom", "Kenji", "Lucia"], ["Oslo", "Lagos", "Lima", "Perth"]),
    eval_dataset=examples(["Noor", "Peter"], ["Hanoi"]),
    data_collator=DataCollatorForTokenClassification(tokenizer),
    processing_class=tokenizer,
    compute_metrics=accuracy,
)
trainer.train()
trainer.save_model()
