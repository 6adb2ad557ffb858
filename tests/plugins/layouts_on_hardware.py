"""Every layout on two real devices, against the CPU. Started by `test_on_real_hardware`."""

import pytest

from distributed import LAYOUTS
from support import oracle
from support.tasks import COMPLETE
from support.trainers import build, extended, logged

if __name__ == "__main__":
    rows, expected = COMPLETE.rows(37), COMPLETE.model("gpt2")
    losses = oracle.train(expected, rows, 14, max_norm=1.0)
    for name, layout in LAYOUTS.items():
        if name == "full" and extended().device.type == "xla":
            continue
        args = extended(**layout, effective_batch_size=14, max_grad_norm=1.0, output_dir=name)
        trainer = build(COMPLETE.model("gpt2"), args, rows)
        trainer.train()
        trainer.save_model()
        trainer.runtime.collectives.barrier()
        assert logged(trainer) == pytest.approx(losses, abs=1e-4), name
        oracle.assert_same_weights(type(expected).from_pretrained(name), expected, 1e-4)
