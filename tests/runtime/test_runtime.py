import json
import math
import os
import runpy
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from anychip import AnychipError, Runtime
from support import ROOT, oracle
from support.tasks import CLASSIFY, collate


def prepared(runtime, dropout=0.0, seed=0, kind=torch.optim.SGD):
    model = CLASSIFY.model("bert", dropout, seed)
    return runtime.prepare(model, kind(model.parameters(), oracle.LEARNING_RATE))


def run(runtime, model, optimizer, rows, scheduler=None, **keywords):
    norms = []
    for batch in runtime.prepare(DataLoader(rows, 4, collate_fn=collate)):
        with runtime.autocast():
            loss = model(**batch).loss
        runtime.backward(loss)
        norms.append(runtime.step(optimizer, scheduler, **keywords))
    return norms


def test_a_hand_written_loop_is_the_plain_loop():
    runtime, rows, expected = Runtime(), CLASSIFY.rows(10), CLASSIFY.model("bert")
    model, optimizer = prepared(runtime)
    assert max(run(runtime, model, optimizer, rows, max_grad_norm=0.5)) > 0.5
    oracle.train(expected, rows, 4, shuffle=False, max_norm=0.5)
    oracle.assert_same_weights(model, expected, 0)


@pytest.mark.parametrize("share_of_the_norm", [0.999, 1, 1.001])
def test_clipping_at_the_limit_is_torchs(share_of_the_norm):
    runtime, rows, expected = Runtime(), CLASSIFY.rows(4), CLASSIFY.model("bert")
    (norm,) = run(runtime, *prepared(runtime), rows)
    model, optimizer = prepared(runtime)
    run(runtime, model, optimizer, rows, max_grad_norm=share_of_the_norm * float(norm))
    oracle.train(expected, rows, 4, shuffle=False, max_norm=share_of_the_norm * float(norm))
    oracle.assert_same_weights(model, expected, 0)


def test_a_weight_that_the_optimizer_lists_twice_counts_once_in_the_norm():
    runtime, model = Runtime(), torch.nn.Linear(1, 1, bias=False)
    with pytest.warns(UserWarning, match="duplicate parameters"):
        model, optimizer = runtime.prepare(model, torch.optim.SGD([model.weight, model.weight]))
    runtime.backward(model(torch.tensor([3.0])).sum())
    assert runtime.step(optimizer) == 3


def test_the_example_loop_learns():
    example = runpy.run_path(str(ROOT / "examples/hand_written_loop.py"))
    assert example["loss"] < 0.01


def test_two_runtimes_live_side_by_side():
    runtimes = {torch.bfloat16: Runtime(precision="bf16"), torch.float16: Runtime(precision="fp16")}
    for dtype, runtime in {**runtimes, torch.float32: Runtime()}.items():
        with runtime.autocast():
            assert torch.nn.Linear(2, 2)(torch.ones(2)).dtype == dtype


def test_loss_scaling_keeps_gradients_that_fp16_would_lose():
    runtime, layer = Runtime(precision="fp16"), torch.nn.Linear(1, 1, bias=False)
    layer, optimizer = runtime.prepare(layer, torch.optim.SGD(layer.parameters(), 1.0))
    with runtime.autocast():
        loss = layer(torch.ones(1)).float().sum() * 1e-8
    runtime.backward(loss)
    assert runtime.step(optimizer) == pytest.approx(1e-8, rel=1e-2)


def test_a_step_that_overflows_changes_nothing_and_lowers_the_scale():
    runtime, layer = Runtime(precision="fp16"), torch.nn.Linear(1, 1, bias=False)
    layer, optimizer = runtime.prepare(layer, torch.optim.SGD(layer.parameters(), 1.0))
    start, norms = layer.weight.item(), []
    for _ in range(3):
        assert layer.weight.item() == start
        with runtime.autocast():
            runtime.backward(layer(torch.ones(1)).float().sum() * 2)
        norms.append(runtime.step(optimizer))
    assert norms == [math.inf, math.inf, 2.0]
    assert layer.weight.item() == pytest.approx(start - 2)


def test_save_and_load_continue_exactly():
    def start(seed):
        runtime = Runtime()
        model, optimizer = prepared(runtime, 0.1, seed, torch.optim.AdamW)
        return runtime, model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    rows = CLASSIFY.rows(8)
    runtime, model, optimizer, scheduler = start(0)
    for epoch in range(2):  # The second save replaces the first.
        run(runtime, model, optimizer, rows, scheduler)
        runtime.save("saved", model, optimizer, scheduler, extra={"epoch": epoch})
    run(runtime, model, optimizer, rows, scheduler)

    runtime, resumed, optimizer, scheduler = start(1)
    assert runtime.load("saved", resumed, optimizer, scheduler) == {"epoch": 1}
    run(runtime, resumed, optimizer, rows, scheduler)
    oracle.assert_same_weights(resumed, model, 0)


def test_save_never_replaces_the_users_files():
    runtime = Runtime()
    model, _ = prepared(runtime)
    runtime.save("saved", model)
    Path("saved/notes.txt").write_text("mine")
    with pytest.raises(AnychipError, match="notes.txt"):
        runtime.save("saved", model)
    assert Path("saved/notes.txt").read_text() == "mine"


def test_collectives_work_in_one_process():
    collectives, values = Runtime().collectives, torch.tensor([1.0, 2.0])
    for call in (collectives.all_reduce, collectives.all_gather, collectives.reduce_scatter, collectives.broadcast):
        assert call(values).tolist() == [1.0, 2.0]
    assert (collectives.all_gather_object("a"), collectives.broadcast_object("a")) == (["a"], "a")
    with pytest.raises(AnychipError, match="Unknown reduction 'avg'"):
        collectives.all_reduce(values, "avg")


def test_the_plan_is_a_table_and_plain_data():
    os.environ["ANYCHIP_PRECISION"] = "bf16"
    plan = Runtime(zero_1=True).plan
    data = json.loads(json.dumps(plan.to_dict()))
    assert data["precision"]["value"] == "bf16"
    assert "ANYCHIP_PRECISION" in data["precision"]["reason"]
    assert "one data-parallel rank" in data["zero_1"]["reason"]
    assert str(plan).splitlines()[1].split()[:2] == ["backend", "cpu"]


def test_a_false_keyword_beats_the_environment():
    os.environ["ANYCHIP_ZERO_1"] = "1"
    assert (Runtime().plan["zero_1"].value, Runtime(zero_1=False).plan["zero_1"].value) == (True, False)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"precision": "bf61"}, "Did you mean 'bf16'"),
        ({"zero_1": "maybe"}, "Give true or false"),
        ({"tensor_parallel_size": 0}, "1 or more"),
        ({"tensor_parallel_size": 2}, "1 % 2 = 1"),
        ({"verify": "maybe"}, "'auto', true or false"),
        ({"speedups": 3}, "true, false or a list of names"),
        ({"backend_options": "threads"}, "a dictionary"),
    ],
)
def test_a_bad_keyword_is_refused(keywords, message):
    with pytest.raises(AnychipError, match=message):
        Runtime(**keywords)
