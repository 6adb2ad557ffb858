"""Rewards a chat model for answering briefly. A script for TRL's stock GRPOTrainer, which needs `pip install trl`:

anychip run examples/tasks/grpo.py [MODEL]
"""

import sys

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
COUNTRIES = ["France", "Japan", "Peru", "Kenya", "Norway", "Egypt", "Canada", "India"]


def brevity(completions, **_):
    return [-float(len(reply["content"])) for (reply,) in completions]


def question(country):
    return {"prompt": [{"role": "user", "content": f"What is the capital of {country}?"}]}


trainer = GRPOTrainer(
    model=MODEL,
    reward_funcs=brevity,
    args=GRPOConfig(
        "runs/grpo",
        learning_rate=3e-5,
        num_train_epochs=1,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        num_generations=8,
        max_completion_length=12,
        logging_steps=1,
        bf16=False,  # TRL's default needs a GPU.
    ),
    train_dataset=Dataset.from_list([question(country) for country in COUNTRIES]),
)
trainer.train()
trainer.save_model()
