"""TRL's own fused head is given only the labelled positions, and logs what it does in a stock run."""

import peft
import pytest
from accelerate.state import AcceleratorState

from anychip import adapt
from support import oracle
from support.libraries import dpo, sft, stock
from support.speedups import used
from support.trainers import logged

SGD = {"optim": "sgd", "learning_rate": 0.1, "num_train_epochs": 1, "dropout": 0.0, "eval_strategy": "epoch"}
OF_SFT = ("entropy", "mean_token_accuracy", "eval_entropy", "eval_mean_token_accuracy")
LORA = {"peft_config": peft.LoraConfig(r=2, target_modules=["q_proj"])}
EXHAUSTIVE = pytest.mark.exhaustive


@pytest.mark.parametrize(
    ("make", "settings", "metrics"),
    [
        pytest.param(sft, LORA, OF_SFT, id="sft with lora"),
        pytest.param(dpo, {}, ("entropy", "logits/chosen", "logps/rejected", "rewards/margins"), id="dpo"),
        pytest.param(sft, {"loss_type": "dft"}, OF_SFT, id="dft", marks=EXHAUSTIVE),
        pytest.param(sft, {"padding_free": True, "max_length": None}, OF_SFT, id="no padding", marks=EXHAUSTIVE),
        pytest.param(sft, {"label_smoothing_factor": 0.1}, OF_SFT, id="smoothed", marks=EXHAUSTIVE),
    ],
)
def test_the_same_weights_and_metrics(make, settings, metrics):
    shared = {**SGD, **settings, "per_device_eval_batch_size": 7}
    theirs = make(stock, output_dir="stock", **shared)
    theirs.train()
    AcceleratorState._reset_state(reset_partial_state=True)
    ours = make(adapt, speedups=True, **shared)
    ours.train()
    assert used(ours) >= ({"labelled_head", "lean_lora"} if settings is LORA else {"labelled_head"})
    oracle.assert_same_weights(ours.model, theirs.model)
    for name in ("loss", *metrics):
        assert logged(ours, name) == pytest.approx(logged(theirs, name), rel=1e-4, abs=1e-5) != [], name
