"""The tiny runs that a release made for `tests/stored/`, and that the tests repeat with today's code.

They use only public names. Changing a model, the data or a setting here invalidates what is stored.
"""

import csv
import random
from pathlib import Path

import peft
import tokenizers
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

import anychip

STEPS, SAVED_STEP = 6, 2
_SIZES = {
    "vocab_size": 16,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 16,
    "pad_token_id": 0,
}
# AdamW, so that a resume needs the optimizer's state. The large epsilon keeps it from magnifying rounding errors.
ARGUMENTS = {
    "output_dir": "out",
    "optim": "adamw_torch",
    "adam_epsilon": 1e-4,
    "learning_rate": 0.01,
    "max_steps": STEPS,
    "effective_batch_size": 8,
    "per_device_train_batch_size": 4,
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
}


def with_fixed_weights(model):
    """Set the weights without a random generator, since initialisation differs between releases of transformers."""
    for index, (_, weight) in enumerate(sorted(model.named_parameters())):
        values = torch.arange(1, weight.numel() + 1, dtype=torch.float64).square().add(index).sin()
        weight.data.copy_(0.4 * values.view_as(weight))
    return model


def llama():
    return with_fixed_weights(transformers.LlamaForCausalLM(transformers.LlamaConfig(**_SIZES)))


def llama_with_lora():
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    model = with_fixed_weights(peft.get_peft_model(llama(), config))
    model.get_base_model().model.norm.weight.requires_grad_()  # PEFT does not save this, so anychip has to.
    return model


def llama_on_a_small_device():
    """A stand-in: a pass of more than four examples runs out of memory."""

    def check(module, values, keywords):
        if len(keywords["input_ids"]) > 4:
            raise torch.OutOfMemoryError("out of memory")

    model = llama()
    model.register_forward_pre_hook(check, with_kwargs=True)
    return model


def examples():
    rng = random.Random(0)
    return [{"input_ids": [rng.randrange(1, 16) for _ in range(rng.randint(3, 9))]} for _ in range(29)]


def collate(batch):
    ids = pad_sequence([torch.tensor(example["input_ids"]) for example in batch], batch_first=True)
    return {"input_ids": ids, "attention_mask": ids.ne(0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def arguments(cls=anychip.TrainingArguments, **changes):
    return cls(**{**ARGUMENTS, **changes})


def trainer(model, args=None, **changes):
    built = anychip.Trainer(model, args or arguments(**changes), collate, examples(), examples()[:11])
    built.remove_callback(transformers.PrinterCallback)
    return built


#: The layouts whose checkpoints two ranks wrote.
LAYOUTS = {
    "zero-1": {"zero_1": True},
    "tensor-parallel": {"tensor_parallel_size": 2},
    "fully-sharded": {"fully_shard": True},
}
#: Micro-batches too large for `llama_on_a_small_device`, and speed-ups that any machine has.
PROBED = {"per_device_train_batch_size": 8, "speedups": ["packing", "cheap_dropout"]}
#: Arguments to pickle, as their class and the keywords beyond `ARGUMENTS`.
PICKLED = {
    "own": (anychip.TrainingArguments, {"speedups": False}),
    "adapted": (anychip.adapt(transformers.Seq2SeqTrainingArguments), {"generation_num_beams": 3}),
}


class Loop:
    """A hand-written loop. It trains on random inputs, so a resume needs the random generators too."""

    def __init__(self):
        torch.manual_seed(0)
        self.runtime, model = anychip.Runtime(), with_fixed_weights(torch.nn.Linear(4, 1))
        self.model, self.optimizer = self.runtime.prepare(model, torch.optim.AdamW(model.parameters(), 0.05))
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, step_size=3, gamma=0.5)

    def train(self, steps):
        for _ in range(steps):
            self.runtime.backward(self.model(torch.rand(5, 4)).square().mean())
            self.runtime.step(self.optimizer, self.scheduler)
        return self


EXTRA = {"step": SAVED_STEP, "best": {"loss": 0.5}, "tags": ["naïve", None]}

_TOPICS = {"fruit": ["apple", "pear", "plum"], "vehicle": ["car", "bus", "tram"]}
#: The words of an `anychip train` on what `write_command_inputs` writes.
COMMAND = [
    *("train", "--task=text-classification", "--model=tiny", "--train-file=topics.csv", "--eval-file=topics.csv"),
    *("--text-column=message", "--label-column=topic", "--optim=sgd", "--learning-rate=0.3", "--seed=7"),
    *("--effective-batch-size=5", "--per-device-train-batch-size=3", "--num-train-epochs=2", "--save-strategy=no"),
]


def write_command_inputs():
    vocabulary = ["[PAD]", "[UNK]", *(word for words in _TOPICS.values() for word in words)]
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(vocabulary)}, "[UNK]"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, pad_token="[PAD]").save_pretrained("tiny")
    config = transformers.BertConfig(
        **_SIZES, id2label=dict(enumerate(_TOPICS)), hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
    )
    with_fixed_weights(transformers.BertForSequenceClassification(config)).save_pretrained("tiny")
    rows = [(f"{a} {b}", topic) for topic, words in _TOPICS.items() for a in words for b in words]
    with Path("topics.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("message", "topic"), *rows])
