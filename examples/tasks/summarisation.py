"""Sums up made-up complaints in a few words. A script for the stock Seq2SeqTrainer:

anychip run examples/tasks/summarisation.py [MODEL]
"""

import sys

import numpy as np
from datasets import Dataset
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
)

MODEL = sys.argv[1] if len(sys.argv) > 1 else "google/flan-t5-small"
SUMMARIES = {
    "I opened the box today and the {} was in pieces. Please send me another.": "Replace the broken {}",
    "It has been three weeks, and there is still no sign of my {}.": "Find the late {}",
    "My bank shows two payments, but I only ever bought one {}.": "Refund the second payment for the {}",
}

tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForSeq2SeqLM.from_pretrained(MODEL)


def examples(*items):
    pairs = [(text.format(item), summary.format(item)) for item in items for text, summary in SUMMARIES.items()]
    return Dataset.from_list([dict(tokenizer(f"summarize: {text}", text_target=summary)) for text, summary in pairs])


def exact_match(output):
    found, wanted = (tokenizer.batch_decode(np.where(ids < 0, tokenizer.pad_token_id, ids), True) for ids in output)
    return {"exact_match": np.mean([one == other for one, other in zip(found, wanted, strict=True)])}


trainer = Seq2SeqTrainer(
    model=model,
    args=Seq2SeqTrainingArguments(
        "runs/summarisation",
        learning_rate=1e-3,
        per_device_train_batch_size=6,
        eval_strategy="epoch",
        eval_on_start=True,
        predict_with_generate=True,
        generation_max_length=12,
    ),
    train_dataset=examples("lamp", "kettle", "chair", "mirror", "radio", "vase", "clock", "desk"),
    eval_dataset=examples("camera", "bowl"),
    data_collator=DataCollatorForSeq2Seq(tokenizer, model),
    processing_class=tokenizer,
    compute_metrics=exact_match,
)
trainer.train()
trainer.save_model()
