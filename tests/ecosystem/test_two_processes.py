"""One launch of two processes, and what its runs left behind."""

import json

import mlflow
import pytest
import safetensors.torch
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from distributed.cases import EXHAUSTIVE, cases_for, selected_cases
from distributed.ecosystem import WITH_SGD
from distributed.test_processes import torchrun
from support import libraries


@pytest.fixture(scope="module")
def job(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    worker = ["-m", "distributed.worker", folder, "ecosystem", *selected_cases(request)]
    with torchrun(folder, 1, 2, *worker) as (launcher,):
        assert launcher.wait(900) == 0, (folder / "log").read_text()[-3000:]
    return folder


def marked(case):
    return pytest.param(case, marks=[pytest.mark.exhaustive] * (("ecosystem", case) in EXHAUSTIVE))


@pytest.mark.parametrize("case", [marked(case) for case in cases_for("ecosystem")])
def test_in_both_processes(job, case):
    for rank in range(2):
        if fault := json.loads((job / f"rank-{rank}.json").read_text())[case]:
            pytest.fail(f"On rank {rank}: {fault}", pytrace=False)


@pytest.mark.parametrize("case", [f"weights_to_compare-{name}" for name in ("sft", "dpo", "embedding")])
def test_the_weights_are_those_of_the_stock_run_of_whole_batches(job, case):
    make = getattr(libraries, case.removeprefix("weights_to_compare-"))
    trainer = make(libraries.stock, per_device_train_batch_size=5, max_steps=3, **WITH_SGD)
    trainer.train()
    trainer.save_model()
    ours, theirs = (safetensors.torch.load_file(f"{folder}/out/model.safetensors") for folder in (job / case, "."))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)


def losses(job):
    history = json.loads((job / "reports/out/trainer_state.json").read_text())["log_history"]
    return [(entry["step"], pytest.approx(entry["loss"])) for entry in history if "loss" in entry]


@pytest.mark.parametrize("case", ["reports"])
def test_tensorboard_has_the_metrics_and_the_plan_once(job, case):
    (file,) = (job / case).rglob("events.out.*")
    assert file.parent.name == "board"
    events = EventAccumulator(str(file)).Reload()
    assert [(event.step, event.value) for event in events.Scalars("train/loss")] == losses(job)
    assert len(losses(job)) == 3
    assert len(events.Scalars("eval/loss")) == 1
    (plan,) = events.Tensors("plan/text_summary")
    assert b"optimizer state is in 2 shards" in plan.tensor_proto.string_val[0]
    assert b"a mean over" in plan.tensor_proto.string_val[0]


@pytest.mark.parametrize("case", ["reports"])
def test_mlflow_has_the_metrics_and_the_plan_once(job, case):
    client = mlflow.MlflowClient(f"sqlite:///{job}/{case}/mlflow.db")
    (run,) = client.search_runs(["0"])
    history = client.get_metric_history(run.info.run_id, "loss")
    assert sorted((metric.step, metric.value) for metric in history) == losses(job)
    assert (run.info.status, run.data.params["zero_1"]) == ("FINISHED", "True")
    assert run.data.tags.items() >= {"anychip.backend": "cpu", "anychip.rows_per_step": "8"}.items()
    assert "optimizer state is in 2 shards" in run.data.tags["anychip.plan"]
