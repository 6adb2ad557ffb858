"""Tiny runs of other libraries' trainers. `wrap` is `anychip.adapt`, or `stock` for the library as it is."""

import random
from functools import partial
from pathlib import Path

import datasets
import sentence_transformers as st
import tokenizers
import transformers
import trl
from sentence_transformers.sentence_transformer import evaluation, losses, modules

from support.tasks import CAUSAL, CLASSIFY, REGRESS
from support.trainers import ADAMW, LIKE_THE_ORACLE, extended

WORDS = [f"w{number}" for number in range(40)]


def stock(cls):
    return cls


def tokenizer():
    words = {word: number for number, word in enumerate(["[PAD]", "[UNK]", "[END]", *WORDS])}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "[UNK]"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, pad_token="[PAD]", eos_token="[END]")


def texts(*columns, count=14, **more):
    rng = random.Random(0)
    table = {name: [" " + " ".join(rng.sample(WORDS, rng.randint(2, 9))) for _ in range(count)] for name in columns}
    return datasets.Dataset.from_dict(
        {**table, **{name: [draw(rng) for _ in range(count)] for name, draw in more.items()}}
    )


def _arguments(wrap, cls, settings):
    return wrap(cls)(**{**LIKE_THE_ORACLE, **ADAMW, "num_train_epochs": 1.5, "bf16": False, **settings})


def sft(wrap, peft_config=None, dropout=0.1, **settings):
    rows = texts("prompt", "completion")
    args = _arguments(wrap, trl.SFTConfig, settings)
    given = {"train_dataset": rows, "eval_dataset": rows, "processing_class": tokenizer(), "peft_config": peft_config}
    return wrap(trl.SFTTrainer)(CAUSAL.model("llama", dropout), args, **given)


def dpo(wrap, dropout=0.1, rows=None, **settings):
    rows = rows or texts("prompt", "chosen", "rejected")
    args = _arguments(wrap, trl.DPOConfig, settings)
    models = (CAUSAL.model("llama", dropout), CAUSAL.model("llama", seed=1))
    return wrap(trl.DPOTrainer)(*models, args, train_dataset=rows, eval_dataset=rows, processing_class=tokenizer())


def embedding(wrap, loss="cosine", dropout=0.1, **settings):
    with extended().main_process_first():
        if not Path("encoder").exists():
            CLASSIFY.model("bert", dropout).bert.save_pretrained("encoder")
            tokenizer().save_pretrained("encoder")
    layers = [modules.Transformer("encoder"), modules.Pooling(16)]
    transformers.set_seed(0)
    model = st.SentenceTransformer(modules=layers, device="cpu")
    scored = texts("first", "second", label=random.Random.random)
    rows, make_loss = {
        "cosine": (scored, losses.CosineSimilarityLoss),
        "ranking": (texts("first", "second"), losses.MultipleNegativesRankingLoss),
        # This loss has weights of its own.
        "softmax": (
            texts("first", "second", label=lambda rng: rng.randrange(3)),
            partial(losses.SoftmaxLoss, embedding_dimension=16, num_labels=3),
        ),
    }[loss]
    evaluator = evaluation.EmbeddingSimilarityEvaluator(*(list(scored[name]) for name in scored.column_names))
    args = _arguments(wrap, st.SentenceTransformerTrainingArguments, settings)
    return wrap(st.SentenceTransformerTrainer)(model, args, rows, loss=make_loss(model), evaluator=evaluator)


def _language_model(wrap, name, examples, settings, **given):
    args = _arguments(wrap, getattr(trl, f"{name}Config"), {"gradient_checkpointing": False, **settings})
    given = {"model": CAUSAL.model("llama"), **given}
    return wrap(getattr(trl, f"{name}Trainer"))(
        args=args, train_dataset=examples, processing_class=tokenizer(), **given
    )


def _reward(completions, **_):
    return [float(sum(map(ord, text)) % 5) for text in completions]


def trl_trainer(name, wrap, stream=False, **settings):
    """One of TRL's trainers, on 32 examples."""
    generating = {"max_completion_length": 5}
    columns, more_settings, given = {
        "SFT": (("prompt", "completion"), {}, {}),
        "DPO": (("prompt", "chosen", "rejected"), {}, {"ref_model": CAUSAL.model("llama", seed=1)}),
        "KTO": (("prompt", "chosen", "rejected"), {}, {"ref_model": CAUSAL.model("llama", seed=1)}),
        "Reward": (("chosen", "rejected"), {}, {"model": REGRESS.model("llama")}),
        "GRPO": (("prompt",), {**generating, "num_generations": 4}, {"reward_funcs": _reward}),
        "RLOO": (("prompt",), {**generating, "num_generations": 4, "beta": 0.0}, {"reward_funcs": _reward}),
        "Distillation": (("prompt",), generating, {"teacher_model": CAUSAL.model("llama", seed=1)}),
    }[name]
    examples = texts(*columns, count=32)
    examples = examples.to_iterable_dataset() if stream else examples
    return _language_model(wrap, name, examples, {**more_settings, **settings}, **given)
