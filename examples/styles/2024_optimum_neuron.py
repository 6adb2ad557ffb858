"""As written for optimum-neuron on Trainium. Only the import is changed, and it runs on any backend."""

from tickets import new_model, read, tokenizer

from anychip import Trainer as NeuronTrainer
from anychip import TrainingArguments as NeuronTrainingArguments

args = NeuronTrainingArguments(
    output_dir="runs/2024-optimum-neuron",
    learning_rate=2e-4,
    bf16=True,
    half_precision_backend="xla",
    zero_1=True,
    tensor_parallel_size=1,
    pipeline_parallel_size=1,
    disable_sequence_parallel=True,
    neuron_cc_optlevel=1,
    skip_cache_push=True,
    use_xser=False,
)
trainer = NeuronTrainer(model=new_model(), args=args, train_dataset=read("train"), tokenizer=tokenizer)
trainer.train()
trainer.save_model()
