"""As written for the newest transformers. With its import changed, it runs on transformers 4.57 too."""

from tickets import accuracy, new_model, read, tokenizer

from anychip import Trainer, TrainingArguments

args = TrainingArguments(
    "runs/today",
    eval_strategy="epoch",
    learning_rate=2e-4,
    warmup_steps=0.1,
    activation_checkpointing=True,
    gradient_accumulation_steps=2,
    train_sampling_strategy="batch_rebalance",
)
trainer = Trainer(
    model_init=new_model,
    args=args,
    train_dataset=read("train"),
    eval_dataset=read("eval"),
    processing_class=tokenizer,
    compute_metrics=accuracy,
)
trainer.train()
trainer.save_model()
