"""As written in 2023, before `compute_loss` and `log` gained parameters. Only the import is changed."""

import math

from tickets import accuracy, new_model, read, tokenizer
from torch.nn.functional import cross_entropy

from anychip import Trainer, TrainingArguments


class FocalTrainer(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        losses = cross_entropy(outputs.logits, labels, reduction="none")
        loss = ((1 - (-losses).exp()) ** 2 * losses).mean()
        return (loss, outputs) if return_outputs else loss

    def log(self, logs):
        if "eval_loss" in logs:
            logs["eval_bits"] = logs["eval_loss"] / math.log(2)
        super().log(logs)


args = TrainingArguments(
    "runs/2023-own-loss", evaluation_strategy="epoch", gradient_accumulation_steps=2, learning_rate=2e-4
)
trainer = FocalTrainer(new_model(), args, None, read("train"), read("eval"), tokenizer, compute_metrics=accuracy)
trainer.train()
trainer.save_model()
