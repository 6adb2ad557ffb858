"""`adapt` under the real TRL and sentence-transformers, in one process."""

import warnings

import peft
import pytest
import torch
import trl
from accelerate.state import AcceleratorState

from anychip import adapt
from support import oracle
from support.libraries import dpo, embedding, sft, stock, texts, tokenizer
from support.tasks import CAUSAL
from support.trainers import LIKE_THE_ORACLE, extended, logged

pytestmark = pytest.mark.usefixtures("without_speedups")
BF16 = {"bf16": True, "use_cpu": True}
EPOCHS = {"eval_strategy": "epoch", "save_strategy": "epoch"}
# The lowest counts as best, so that the best is not the last.
BEST = {**EPOCHS, "load_best_model_at_end": True, "metric_for_best_model": "pearson_cosine", "greater_is_better": False}
RUNS = {
    "sft": (sft, {**EPOCHS, "per_device_eval_batch_size": 4}, "mean_token_accuracy"),
    "sft in bf16, packed": (sft, {**BF16, "packing": True, "max_length": 24, "packing_strategy": "wrapped"}, "entropy"),
    "sft with lora": (sft, {"peft_config": peft.LoraConfig(r=2, target_modules=["q_proj"])}, "num_tokens"),
    "dpo": (dpo, {**EPOCHS, "per_device_eval_batch_size": 7}, "eval_rewards/margins"),
    "dpo in bf16, with a moving reference": (
        dpo,
        {**BF16, "sync_ref_model": True, "ref_model_sync_steps": 2},
        "rewards/margins",
    ),
    "dpo, precomputed": (dpo, {"precompute_ref_log_probs": True}, "rewards/chosen"),
    "embedding, with only an evaluator": (embedding, BEST, "eval_pearson_cosine"),
    "embedding, in-batch": (embedding, {"loss": "ranking", "batch_sampler": "no_duplicates"}, "grad_norm"),
}


@pytest.mark.parametrize(("make", "settings", "metric"), RUNS.values(), ids=RUNS)
def test_the_same_weights_and_logs_as_the_stock_run(make, settings, metric):
    theirs = make(stock, output_dir="stock", **settings)
    theirs.train()
    AcceleratorState._reset_state(reset_partial_state=True)  # As in a process that has only ours.
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "anychip has its own loop")
        ours = make(adapt, **settings)
    ours.train()
    oracle.assert_same_weights(ours.model, theirs.model, 0)
    assert logged(ours, metric)
    for name in ("loss", metric):
        assert logged(ours, name) == pytest.approx(logged(theirs, name), rel=1e-5), name
    assert ours.state.best_global_step == theirs.state.best_global_step


@pytest.mark.parametrize(
    ("make", "settings"),
    [(sft, {}), (sft, {"padding_free": True, "max_length": None}), (dpo, {}), (embedding, {"loss": "softmax"})],
    ids=["sft", "sft without padding", "dpo", "embedding"],
)
def test_accumulation_gives_the_stock_run_of_whole_batches(make, settings):
    sgd = {
        "optim": "sgd",
        "learning_rate": 0.1,
        "max_grad_norm": 0.0,
        "num_train_epochs": 1,
        "dropout": 0.0,
        **settings,
    }
    whole = make(stock, per_device_train_batch_size=9, **sgd)
    whole.train()
    pieces = make(adapt, per_device_train_batch_size=3, gradient_accumulation_steps=3, **sgd)
    pieces.train()
    oracle.assert_same_weights(getattr(pieces, "loss", pieces.model), getattr(whole, "loss", whole.model))
    assert "reproduces the full-batch gradient" in pieces.plan["loss"].reason
    # Padding aside, the trials of the loss have added no token to TRL's own count.
    assert logged(pieces, "num_tokens") == logged(whole, "num_tokens")


def test_trls_default_of_bf16_needs_no_gpu():
    args = adapt(trl.SFTConfig)("out", max_steps=1, report_to="none", save_strategy="no", evaluation_strategy="no")
    trainer = adapt(trl.SFTTrainer)(CAUSAL.model("llama"), args, train_dataset=texts("text"), tokenizer=tokenizer())
    trainer.train()
    assert (trainer.runtime.precision, trainer.model.dtype) == ("bf16", torch.float32)


def test_our_own_arguments_become_trls():
    args = extended(effective_batch_size=5)
    trainer = adapt(trl.SFTTrainer)(CAUSAL.model("llama"), args, train_dataset=texts("text"), tokenizer=tokenizer())
    assert isinstance(trainer.args, trl.SFTConfig)
    assert trainer.args.learning_rate == LIKE_THE_ORACLE["learning_rate"]
    assert trainer.train().global_step == 3
