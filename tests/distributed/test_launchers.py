"""Each launcher starts a script for the stock Trainer, through `anychip run`, and gets one run on two ranks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from distributed.test_processes import free_port, torchrun
from plugins import ON_XLA, require_torch_xla
from support import ROOT, oracle
from support.plugins import ON_THE_CPU, python
from support.tasks import CLASSIFY

TRAIN = """
import atexit, gc, os, signal, transformers
from support import tasks, trainers

atexit.unregister(gc.freeze)  # The Makefile's quick exit would hide a rank that crashes as its objects are freed.

def train(*_, callbacks=None):
    args = trainers.plain(save_strategy="steps", save_steps=1, ddp_timeout=120)
    model, rows = tasks.CLASSIFY.model("bert", num_hidden_layers=1), tasks.CLASSIFY.rows(24)
    trainer = trainers.build(model, args, rows, transformers.Trainer, callbacks=callbacks)
    trainer.train("auto")
    with open(f"rank-{trainer.runtime.processes.rank}", "w") as report:
        report.write(f"{trainer.runtime.device.type} {trainer.runtime.groups.data.size}")
"""
RUN = ["-m", "anychip", "run", "--zero-1", "job.py"]


def assert_one_run(device="cpu", tolerance=1e-5):
    assert [Path(f"rank-{rank}").read_text() for rank in range(2)] == [f"{device} 2"] * 2
    expected = CLASSIFY.model("bert", num_hidden_layers=1)
    oracle.train(expected, CLASSIFY.rows(24), 8)
    oracle.assert_same_weights(type(expected).from_pretrained("out/checkpoint-3"), expected, tolerance)


@pytest.mark.slow
def test_the_tasks_of_srun():
    Path("job.py").write_text(f"{TRAIN}\ntrain()")
    step = {"JOB_ID": 5, "STEP_ID": 0, "STEP_NUM_TASKS": 2, "STEP_TASKS_PER_NODE": 2, "STEP_NODELIST": "localhost"}
    shared = os.environ | ON_THE_CPU | {"PYTHONPATH": str(ROOT / "tests"), "MASTER_PORT": str(free_port())}
    own = [{f"SLURM_{name}": str(n) for name, n in {**step, "PROCID": r, "LOCALID": r}.items()} for r in range(2)]
    tasks = [subprocess.Popen([sys.executable, *RUN], env=shared | variables) for variables in own]
    try:
        assert [task.wait(240) for task in tasks] == [0, 0]
    finally:
        for task in tasks:
            task.kill()
    assert_one_run()


@pytest.mark.slow
def test_torchrun_restarts_after_a_rank_is_killed(tmp_path):
    Path("job.py").write_text(f"""{TRAIN}
import time
attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])

class Die(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        print(f"attempt {{attempt}} step {{state.global_step}}", flush=True)
        if (attempt, rank, state.global_step) == (0, 1, 1):
            signal.raise_signal(signal.SIGKILL)

time.sleep(attempt * rank)  # Rank 0 looks for this rank's address before there is a new one.
train(callbacks=[Die])
""")
    with torchrun(tmp_path, 1, 2, "--max-restarts=1", *RUN) as (launcher,):
        assert launcher.wait(300) == 0, Path("log").read_text()[-3000:]
    assert [f"attempt 1 step {step}" in Path("log").read_text() for step in range(3)] == [False, True, True]
    assert_one_run()


@pytest.mark.exhaustive
def test_torch_xla_launch():
    require_torch_xla()
    Path("job.py").write_text(f"""import torch_xla
from torch_xla.experimental import plugins
{TRAIN}
class TwoChips(plugins.DevicePlugin):
    def physical_chip_count(self):
        return 2

# XLA's CPU device is one chip, for which the launcher would start one process.
plugins.using_dynamic_plugins, plugins.default = lambda: True, TwoChips
if __name__ == "__main__":
    torch_xla._internal.pjrt._merge_replica_results = dict  # It would object that both chips have the number 0.
    torch_xla.launch(train)
""")
    assert "never built" not in python(*RUN, **ON_XLA, PYTHONPATH=ROOT / "tests").stderr
    assert_one_run("xla", 1e-4)


@pytest.mark.exhaustive
def test_torch_xla_launch_with_devices_as_threads_is_refused():
    require_torch_xla()
    code = "import anychip, torch_xla\ndef start(_): anychip.Runtime()\ntorch_xla.launch(start, start_method='fork')"
    assert "2 devices as threads" in python("-c", code, check=False, **ON_XLA, CPU_NUM_DEVICES="2").stderr


LOADS_ITS_MODEL = """
import transformers
from anychip.layout.deferred import is_unread
from support import tasks, trainers

args = trainers.extended(save_strategy="steps", save_steps=1, ddp_timeout=120)
model = transformers.AutoModelForSequenceClassification.from_pretrained("base")
assert all(map(is_unread, model.parameters()))
trainer = trainers.build(model, args, tasks.CLASSIFY.rows(24))
trainer.train()
with open(f"rank-{args.process_index}", "w") as report:
    report.write(f"{trainer.runtime.device.type} {trainer.runtime.groups.data.size}")
"""


@pytest.mark.slow
def test_accelerates_cpu_ram_efficient_loading():
    Path("job.py").write_text(LOADS_ITS_MODEL)
    CLASSIFY.model("bert", num_hidden_layers=1).save_pretrained("base")
    fsdp = ["--use_fsdp", "--fsdp_cpu_ram_efficient_loading", "true", "--fsdp_sync_module_states", "true"]
    ranks = ["--num_processes", "2", "--main_process_port", str(free_port())]
    command = [sys.executable, "-m", "accelerate.commands.launch", *ranks, *fsdp, "job.py"]
    subprocess.run(command, env=os.environ | ON_THE_CPU | {"PYTHONPATH": str(ROOT / "tests")}, timeout=240, check=True)
    assert_one_run()
