"""As written in 2022 to reach Apple's GPUs, by overriding `device`. Only the import is changed."""

import torch
from tickets import accuracy, new_model, read, tokenizer

from anychip import Trainer, TrainingArguments


class ArgumentsForAppleSilicon(TrainingArguments):
    @property
    def device(self):
        return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


args = ArgumentsForAppleSilicon("runs/2022-own-device", learning_rate=2e-4)
trainer = Trainer(new_model(), args, train_dataset=read("train"), tokenizer=tokenizer, compute_metrics=accuracy)
trainer.train()
print(trainer.evaluate(read("eval")))
trainer.save_model()
