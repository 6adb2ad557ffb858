"""The real schedule-free optimizers, which evaluate other weights than they train."""

import pytest
from safetensors.torch import load_file

from support import oracle
from support.saving import trainer_for


@pytest.mark.parametrize("name", ["schedule_free_adamw", "schedule_free_sgd"])
def test_what_is_evaluated_is_saved_and_a_resume_is_exact(name):
    settings = {"optim": name, "lr_scheduler_type": "constant", "save_steps": 4}
    full, resumed = trainer_for(settings), trainer_for(settings)
    full.train()
    resumed.train("out/checkpoint-4")
    oracle.assert_same_weights(resumed.model, full.model, 0)
    full.save_model("final")
    full.evaluate()
    for folder in ("final", "out/checkpoint-8"):
        oracle.assert_same_weights(load_file(f"{folder}/model.safetensors"), full.model, 1e-6)
