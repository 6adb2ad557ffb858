"""`Runtime.train_step`, against the oracle."""

import copy
import math
import signal
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset
from transformers import BatchEncoding

from anychip import AnychipError, AnychipWarning, Runtime
from support import oracle
from support.faults import fits
from support.loops import prepared, train
from support.plugins import register_backend
from support.tasks import CAUSAL, CLASSIFY, COMPLETE, TAG, TRANSLATE, collate
from support.trainers import ADAMW, build, extended
from support.wrong_backends import Right, times, with_kernel


def summed(model, batch):
    logits = model(batch["input_ids"], batch["attention_mask"]).logits
    return functional.cross_entropy(logits, batch["labels"], reduction="sum") / 10


def class_weighted(model, batch):
    logits = model(batch["input_ids"], batch["attention_mask"]).logits
    return functional.cross_entropy(logits, batch["labels"], torch.tensor([1.0, 5.0, 0.5]))


@pytest.mark.parametrize("micro_batch_size", [None, 1, 3])
@pytest.mark.parametrize(
    ("task", "family", "function"),
    [
        (CLASSIFY, "bert", None),
        (CLASSIFY, "bert", summed),
        (CLASSIFY, "bert", class_weighted),
        (TAG, "bert", None),
        (COMPLETE, "llama", None),
        (COMPLETE, "gpt2", oracle.own_loss),
        (TRANSLATE, "t5", None),
    ],
)
def test_micro_batches_give_the_step_of_the_full_batch(task, family, function, micro_batch_size):
    runtime, examples, model, expected = Runtime(), task.rows(19), task.model(family), task.model(family)
    results = train(runtime, model, examples, 8, function, micro_batch_size=micro_batch_size, max_grad_norm=0.5)
    losses = oracle.train(expected, examples, 8, shuffle=False, loss_of=function or oracle.own_loss, max_norm=0.5)
    assert [result.loss.item() for result in results] == pytest.approx(losses, abs=1e-5)
    assert max(result.grad_norm for result in results) > 0.5
    oracle.assert_same_weights(model, expected)


def test_a_batch_may_be_a_tuple_and_the_loss_function_new_in_each_step():
    def loss_of(model, batch, passes):
        passes.append(len(batch[0]))
        return functional.cross_entropy(model(batch[0]), batch[1])

    torch.manual_seed(0)
    inputs, labels = torch.randn(12, 4), torch.tensor([0, 1, -100, -100, 2, -100] * 2)
    model, expected, runtime, passes = nn.Linear(4, 3), nn.Linear(4, 3), Runtime(), []
    expected.load_state_dict(model.state_dict())
    model, optimizer = prepared(runtime, model)
    for batch in runtime.prepare(DataLoader(TensorDataset(inputs, labels), 6)):
        passes.clear()
        runtime.train_step(model, optimizer, batch, partial(loss_of, passes=passes), micro_batch_size=4)
        loss_of(expected, batch, []).backward()
        torch.optim.SGD(expected.parameters(), oracle.LEARNING_RATE).step()
        expected.zero_grad()
    assert passes == [4, 2]
    oracle.assert_same_weights(model, expected)


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_step_that_runs_out_of_memory_is_redone(in_backward):
    runtime, examples, expected = Runtime(), COMPLETE.rows(27), COMPLETE.model("gpt2")
    model = fits(COMPLETE.model("gpt2"), lambda ids: len(ids) <= 5, in_backward=in_backward)
    with pytest.warns(AnychipWarning, match="training goes on with 3 examples at a time"):
        train(runtime, model, examples, 12)
    oracle.train(expected, examples, 12, shuffle=False)
    oracle.assert_same_weights(model, expected)
    with pytest.raises(torch.OutOfMemoryError, match="Lower micro_batch_size"):
        train(Runtime(), model, examples, 12, auto_find_batch_size=False)


def test_speedups_are_used_and_change_nothing():
    runtime, examples = Runtime(speedups=True), COMPLETE.rows(16, longest=40)
    model, expected = COMPLETE.model("gpt2"), COMPLETE.model("gpt2")
    train(runtime, model, examples, 8, micro_batch_size=4)
    oracle.train(expected, examples, 8, shuffle=False)
    oracle.assert_same_weights(model, expected)
    assert {runtime.plan[f"speed-up {name}"].value for name in ("packing", "labelled_head")} == {"used"}


def test_batches_are_padded_for_a_device_that_wants_few_shapes():
    register_backend("chip", create=lambda context: Right(context, static_shapes=True))
    runtime, examples, shapes = Runtime(verify=False), CAUSAL.rows(11), []
    model, expected = CAUSAL.model("llama"), CAUSAL.model("llama")
    embeddings = model.get_input_embeddings()
    embeddings.register_forward_pre_hook(
        lambda module, ids: shapes.append(ids[0].shape) if module is embeddings else None
    )
    train(runtime, model, examples, 8, micro_batch_size=4)
    oracle.train(expected, examples, 8, shuffle=False)
    oracle.assert_same_weights(model, expected)
    assert shapes == [(4, 32)] * 3


def test_the_loops_own_loss_is_verified_before_any_weight_changes():
    register_backend("chip", create=with_kernel("gelu_backward", times(2)))
    model = CLASSIFY.model("bert")
    with pytest.raises(AnychipError, match="does not compute what the CPU does"):
        train(Runtime(), model, CLASSIFY.rows(8), 8, summed)
    oracle.assert_same_weights(model, CLASSIFY.model("bert"), 0)


def test_steps_that_are_never_finite_stop_the_loop():
    runtime, batch = Runtime(), collate(CLASSIFY.rows(4))
    model, optimizer = prepared(runtime, CLASSIFY.model("bert"))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)

    def step():
        spoilt = lambda model, batch: summed(model, batch) * math.nan  # noqa: E731
        return runtime.train_step(model, optimizer, batch, spoilt, scheduler=scheduler, max_nonfinite_steps=2)

    with pytest.warns(AnychipWarning, match="not finite"):
        assert step().loss.isnan()
    with pytest.raises(AnychipError, match="not finite in 2 steps in a row"):
        step()
    assert scheduler.last_epoch == 0
    oracle.assert_same_weights(model, CLASSIFY.model("bert"), 0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"micro_batch_size": 0}, "micro_batch_size is 0"),
        ({"loss_function": "mse"}, "The loss function is a str"),
        ({"loss_function": lambda model, batch: model(**batch).logits}, r"a tensor of shape \(4, 3\)"),
        ({"batch": [torch.ones(2)]}, "needs a dictionary"),
        ({"model": nn.Linear(1, 1)}, "has not prepared the model"),
        ({"optimizer": None}, "An optimizer is needed"),
        ({"batch": {"a": torch.ones(4), "b": torch.ones(8)}, "micro_batch_size": 2}, "cannot be split"),
    ],
)
def test_a_bad_call_names_its_cause(changes, message):
    runtime = Runtime()
    model, optimizer = prepared(runtime, CLASSIFY.model("bert"))
    with pytest.raises(AnychipError, match=message):
        runtime.train_step(**{"model": model, "optimizer": optimizer, "batch": collate(CLASSIFY.rows(4)), **changes})


def run_with_checkpoints(own_generator, signal_at=None):
    """Two shuffled epochs with dropout, from the checkpoint if there is one."""
    torch.manual_seed(0)
    runtime = Runtime()
    model, optimizer = prepared(runtime, CLASSIFY.model("bert", 0.2), torch.optim.AdamW)
    generator = torch.Generator().manual_seed(1) if own_generator else None
    loader = runtime.prepare(DataLoader(CLASSIFY.rows(10), 4, shuffle=True, collate_fn=collate, generator=generator))
    step = runtime.load("run", model, optimizer, loader=loader, missing_ok=True).get("step", 0)
    with runtime.catch_signals() as signals:
        for _ in range(loader.next_epoch, 2):
            for batch in loader:
                step += 1
                if step == signal_at:
                    signal.raise_signal(signal.SIGTERM)
                runtime.train_step(model, optimizer, batch, micro_batch_size=2)
                if signals.received():
                    runtime.save("run", model, optimizer, loader=loader, extra={"step": step}, step=step)
                    signals.exit()
    assert step == 6
    return model


@pytest.mark.parametrize(("step", "own_generator"), [(1, False), (3, False), (6, False), (3, True), (4, True)])
def test_a_loop_saves_on_sigterm_and_resumes_its_place_in_the_data(step, own_generator):
    uninterrupted = run_with_checkpoints(own_generator)
    with pytest.raises(SystemExit, match="143"):
        run_with_checkpoints(own_generator, signal_at=step)
    oracle.assert_same_weights(run_with_checkpoints(own_generator), uninterrupted, 0)


class HasAContext(Right):
    depth = 0

    @contextmanager
    def running(self, model):
        self.depth += 1
        yield
        self.depth -= 1


@pytest.mark.parametrize("style", ["train_step", "autocast", "bare"])
def test_a_loops_passes_run_in_the_backends_context(style):
    register_backend("chip", create=HasAContext)
    runtime, batch, depths = Runtime(verify=False), collate(CLASSIFY.rows(4)), []
    model, optimizer = prepared(runtime, CLASSIFY.model("bert"))
    model.classifier.register_forward_pre_hook(lambda *_: depths.append(runtime.backend.depth))
    model.classifier.weight.register_hook(lambda _: depths.append(runtime.backend.depth))
    if style == "train_step":
        runtime.train_step(model, optimizer, batch)
    else:
        with runtime.autocast() if style == "autocast" else torch.enable_grad():
            loss = model(**batch).loss
        runtime.backward(loss)
    assert (depths, runtime.backend.depth) == ([1, 1], 0)


@pytest.mark.parametrize("style", ["train_step", "autocast", "bare"])
def test_a_skipped_step_leaves_the_buffers_as_they_were(style):
    runtime = Runtime()
    model, optimizer = prepared(runtime, nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))

    def step(inputs):
        if style == "train_step":
            runtime.train_step(model, optimizer, inputs, lambda model, inputs: model(inputs).square().mean())
            return
        with runtime.autocast() if style == "autocast" else torch.enable_grad():
            loss = model(inputs).square().mean()
        runtime.backward(loss)
        runtime.step(optimizer)

    step(torch.randn(4, 2))
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with pytest.warns(AnychipWarning, match="not finite"):
        step(torch.full((4, 2), math.nan))
    before["1.num_batches_tracked"] += style == "bare"  # There, only what is not finite is put back.
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*not finite")
def test_a_skipped_step_keeps_loaded_buffers_and_another_models_graph():
    runtime = Runtime()
    generator, _ = prepared(runtime, nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))
    critic, optimizer = prepared(runtime, nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1)))
    critic.eval()[0].running_mean.fill_(5)
    made = generator(torch.randn(4, 2))
    runtime.backward(critic(made.detach()).mean() * math.nan)
    runtime.step(optimizer)
    runtime.backward(critic(made).mean())
    assert critic[0].running_mean.tolist() == [5, 5]
    assert generator[0].weight.grad.isfinite().all()


@pytest.mark.filterwarnings("ignore:.*not finite")
def test_a_skipped_step_restores_every_model_that_the_loss_calls():
    runtime = Runtime()
    head, (body, optimizer) = runtime.prepare(nn.BatchNorm1d(2)), prepared(runtime, nn.Linear(2, 2))
    runtime.train_step(body, optimizer, torch.full((4, 2), math.nan), lambda body, inputs: head(body(inputs)).mean())
    assert head.running_mean.tolist() == [0, 0]


@pytest.mark.parametrize(
    "buffer",
    [torch.eye(2).to_sparse(), torch.ones(2).to(torch.float8_e4m3fn), torch.tensor([math.nan]), torch.zeros(2)],
)
def test_any_kind_of_buffer_may_be_trained_with_and_saved(buffer):
    runtime, model = Runtime(), nn.Sequential(nn.Linear(2, 2), nn.LazyBatchNorm1d(affine=False))
    model.register_buffer("table", buffer)
    model, optimizer = prepared(runtime, model)
    with runtime.autocast():
        runtime.backward(model(torch.randn(4, 2)).square().mean())
    assert runtime.step(optimizer).isfinite()
    if buffer.dtype is torch.float32 and not buffer.is_sparse:
        buffer.log_()
        runtime.save("saved", model)


def squared_error(model, batch, reduction="mean"):
    return functional.mse_loss(model(batch["views"][0] - batch["views"][1]), batch["target"], reduction=reduction)


@pytest.mark.parametrize(
    "losses",
    [
        [partial(squared_error, reduction=reduction) for reduction in ("sum", "mean")],
        [
            torch.enable_grad()(each)
            for each in (squared_error, lambda model, batch: squared_error(model, batch, "sum"))
        ],
        [lambda model, batch: model(batch.views[0]).mean()],
    ],
    ids=["partials", "decorated", "attributes"],
)
def test_each_loss_function_has_its_own_weighting_and_no_earlier_gradient(losses):
    batch = BatchEncoding({"views": [torch.randn(6, 3), torch.randn(6, 3)], "target": torch.randn(6, 1)})
    runtime, model = Runtime(), nn.Linear(3, 1)
    expected = copy.deepcopy(model)
    model, optimizer = prepared(runtime, model)
    for function in losses:
        squared_error(model, batch).backward()
        runtime.train_step(model, optimizer, batch, function, micro_batch_size=4)
        expected.zero_grad()
        function(expected, batch).backward()
        torch.optim.SGD(expected.parameters(), oracle.LEARNING_RATE).step()
    oracle.assert_same_weights(model, expected)


def test_pixels_are_not_taken_for_labels():
    def loss_of(model, batch):
        return functional.cross_entropy(model(batch[0] / 255), batch[1], torch.tensor([1.0, 5.0, 0.5]))

    batch = (torch.randint(154, 158, (8, 4), dtype=torch.uint8), torch.tensor([0, 0, 0, 1, 1, 2, 2, 1]))
    runtime, model = Runtime(), nn.Linear(4, 3)
    expected = loss_of(model, batch).item()
    result = runtime.train_step(*prepared(runtime, model), batch, loss_of, micro_batch_size=3)
    assert result.loss.item() == pytest.approx(expected)


def test_buffers_that_are_not_finite_are_never_saved():
    runtime = Runtime()
    model = runtime.prepare(nn.BatchNorm1d(2))
    model(torch.full((4, 2), math.nan))
    with pytest.raises(AnychipError, match="'running_mean' is not finite"):
        runtime.save("saved", model)


def test_a_trainers_runtime_saves_and_loads_its_model_and_optimizer():
    first, second = (build(CLASSIFY.model("bert", seed=seed), extended(**ADAMW), CLASSIFY.rows(8)) for seed in (0, 1))
    first.train()
    first.runtime.save("saved", first.model, first.optimizer)
    second.runtime.load("saved", second.model, second.create_optimizer())
    oracle.assert_same_weights(second.model, first.model, 0)
    torch.testing.assert_close(second.optimizer.state_dict()["state"], first.optimizer.state_dict()["state"])
