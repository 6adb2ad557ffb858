"""As written in 2022, with keywords that transformers has since removed. Only the import is changed."""

from tickets import accuracy, new_model, read, tokenizer

from anychip import Trainer, TrainingArguments

args = TrainingArguments(
    output_dir="runs/2022-removed-keywords",
    overwrite_output_dir=True,
    evaluation_strategy="epoch",
    save_strategy="epoch",
    load_best_model_at_end=True,
    learning_rate=2e-4,
    warmup_ratio=0.1,
    group_by_length=True,
    no_cuda=True,
    sharded_ddp="simple",
)
trainer = Trainer(
    model=new_model(),
    args=args,
    train_dataset=read("train"),
    eval_dataset=read("eval"),
    tokenizer=tokenizer,
    compute_metrics=accuracy,
)
trainer.train()
trainer.save_model()
