"""Counts the passes and tokens that probes add to 200 steps of 8 examples with log-normal lengths.

OMP_NUM_THREADS=1 PYTHONPATH=tests python benchmarks/rechecking.py
"""

import random
import tempfile

from support.late_losses import texts
from support.tasks import CAUSAL, Stream
from support.trainers import build, extended

STEPS, STEP = 200, 8


def measure(accumulation, seed):
    draw, model, probes = random.Random(seed), CAUSAL.model("llama", num_hidden_layers=1), []
    lengths = [2 + round(draw.lognormvariate(3, 0.5)) for _ in range(STEPS * STEP)]
    model.register_forward_pre_hook(lambda _, __, given: probes.append(given["input_ids"].numel()), with_kwargs=True)
    size = STEP // accumulation
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation}
        build(model, extended(output_dir=folder, max_steps=STEPS, **sizes), Stream(texts(lengths))).train()
    real = [size * max(lengths[start : start + size]) for start in range(0, len(lengths), size)]
    print(
        f"accumulation {accumulation}, seed {seed}: {len(probes) - len(real)} passes beside {len(real)}, "
        f"with {sum(probes) / sum(real) - 1:.1%} of their tokens"
    )


if __name__ == "__main__":
    for accumulation in (2, 4):
        for seed in range(2):
            measure(accumulation, seed)
