"""What an earlier release wrote still opens. The files in `stored/` are never written again."""

import torch

from support import ROOT
from support.oracle import assert_same_weights
from support.trainers import ADAMW, build, logged, plain


class Line(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        for weight in self.parameters():
            torch.nn.init.ones_(weight)

    def forward(self, features, labels):
        return {"loss": (super().forward(features)[:, 0] - labels).square().mean()}


def trainer_for(**changes):
    rows = [{"features": [n / 7], "labels": n % 3 / 2} for n in range(14)]
    return build(Line(), plain(**{**ADAMW, "num_train_epochs": 2, "data_seed": 1, **changes}), rows)


def test_a_checkpoint_of_format_1_resumes():
    whole, resumed = trainer_for(), trainer_for()
    whole.train()
    resumed.train(ROOT / "tests/stored/format-1/checkpoint-3")
    assert resumed.plan["resume"].value == "step 3"
    assert_same_weights(resumed.model, whole.model)
    assert len(logged(resumed)) == 8
