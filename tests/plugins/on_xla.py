"""Runs on XLA's CPU device, which is a real lazy XLA runtime. It prints what it measured, as JSON."""

import json
import math
import os
import warnings
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch_xla
from torch.utils.checkpoint import checkpoint
from torch_xla._internal import neuron
from torch_xla.core import xla_model
from torch_xla.debug import metrics

import anychip
from anychip.contracts import Processes, Request
from anychip.plan import Plan
from anychip.trainer import compilations
from anychip_neuron import machine, xla
from anychip_neuron.options import NeuronOptions
from anychip_neuron.xla_collectives import XlaCollectives
from plugins import journey
from plugins.machines import trainium
from support import oracle
from support.tasks import CAUSAL, CLASSIFY, REGRESS, Stream
from support.trainers import ADAMW, build, extended, logged, plain

SMALL = {"num_hidden_layers": 1}


def count(name):
    return (metrics.metric_data(name) or [0])[0]


def graphs_run():
    xla_model.wait_device_ops()  # Graphs run in the background, and each is counted only when it ends.
    return count("ExecuteTime")


def bytes_read():
    return (metrics.metric_data("InboundData") or [0, 0])[1]


def stays_on_the_cpu_unasked():
    args = plain(save_strategy="epoch", eval_strategy="epoch")
    assert args.device.type == "xla"
    rows, expected = CLASSIFY.rows(8), CLASSIFY.model("bert")
    trainer = build(CLASSIFY.model("bert"), args, rows, eval_dataset=rows)
    trainer.train()
    oracle.train(expected, rows, 4)
    oracle.assert_same_weights(trainer.model, expected)
    assert (anychip.active_backend().name, args.device.type, graphs_run()) == ("cpu", "cpu", 0)


def classification():
    """Each step is counted as 1 for a step boundary and 1000 for a read from the device."""
    report = journey.compare(
        "xla", lambda: (metrics.counter_value("MarkStep") or 0) + 1000 * count("TransferFromDeviceTime")
    )
    journey.assert_like_the_cpu(report)
    steps = report["counted in each step"]
    assert steps[1:45] + steps[46:] == [1] * 47, steps  # The first step tries the padding, and the 46th saves.
    assert report["plan"]["fused optimizer"]["value"] is False
    assert report["plan"]["verification"]["value"] == "off"
    assert 2 <= report["metrics"]["compilations"] <= 10
    return report


def only_saving_reads_the_model():
    rows, model = CLASSIFY.rows(12), CLASSIFY.model("bert", **SMALL, vocab_size=4096)
    size = 4 * model.num_parameters()
    evaluating = {"eval_strategy": "steps", "eval_steps": 1, "per_device_eval_batch_size": 4}
    args = extended(backend="xla", save_strategy="steps", save_steps=3, save_only_model=True, **evaluating)
    watch, before = journey.Watch(bytes_read), bytes_read()
    trainer = build(model, args, rows, eval_dataset=rows, callbacks=[watch])
    trainer.train()
    assert trainer.plan["evaluation padding"].value == "lengths and rows"
    assert "checked" in trainer.plan["evaluation loss"].reason
    copies = np.diff([before, *watch.values, bytes_read()]) / size
    assert copies == pytest.approx([0, 0, 0, 1], abs=0.05)  # The set-up, and three steps of which the last saves.


def measuring_and_profiling_add_no_graph_and_no_read():
    def run(**measuring):
        watch = journey.Watch(lambda: (graphs_run(), count("TransferFromDeviceTime")))
        args = extended(backend="xla", logging_steps=2, **measuring)
        trainer = build(CLASSIFY.model("bert", **SMALL, vocab_size=4096), args, CLASSIFY.rows(12), callbacks=[watch])
        trainer.train()
        return trainer, np.diff(watch.values, axis=0).tolist()

    (_, usual), (trainer, measured) = run(), run(performance_metrics=True, profile_steps="2-3")
    assert (measured, len(logged(trainer, "tokens_per_second"))) == (usual, 1), (measured, usual)
    (trace,) = Path("out/profile/steps-2-3").rglob("*.xplane.pb")
    assert all(name in trace.read_bytes() for name in (b"step 3", b"reduction and clipping"))


def weights_that_are_not_finite_are_found_on_the_device():
    runtime, model = anychip.Runtime("xla"), torch.nn.Sequential(*(torch.nn.BatchNorm1d(999) for _ in range(2)))
    model[0].running_mean[5] = math.nan  # A placeholder.
    placed, before = runtime._engine.place_model(model), bytes_read()
    assert placed.non_finite_tensors() == []
    spoilt = {"0.weight": math.nan, "1.weight": math.inf, "1.bias": -math.inf, "1.running_var": math.nan}
    model.load_state_dict(
        {name: torch.zeros(999).index_fill(0, torch.tensor(7), v) for name, v in spoilt.items()}, False
    )
    assert placed.non_finite_tensors() == list(spoilt)
    assert bytes_read() - before < 100


def tied_weights_accumulation_and_the_users_optimizer():
    rows, model, expected = CAUSAL.rows(11), CAUSAL.model("gpt2", n_layer=1), CAUSAL.model("gpt2", n_layer=1)
    given = (torch.optim.SGD(model.parameters(), oracle.LEARNING_RATE), None)
    trainer = build(model, extended(backend="xla", gradient_accumulation_steps=2), rows, optimizers=given)
    trainer.train()
    assert logged(trainer) == pytest.approx(oracle.train(expected, rows, 8), abs=1e-4)
    assert model.lm_head.weight is model.transformer.wte.weight
    trainer.save_model("tied")
    oracle.assert_same_weights(type(model).from_pretrained("tied"), expected, 1e-4)


def a_step_that_is_not_finite_is_masked_on_the_device():
    rows = [{"input_ids": [3, 4], "attention_mask": [1, 1], "labels": label} for label in (math.nan, 0.5, math.nan)]
    args = extended(**ADAMW, backend="xla", per_device_train_batch_size=1, max_steps=3, logging_steps=3)
    trainer = build(REGRESS.model("bert", **SMALL), args, Stream(rows))
    assert trainer.train().metrics["skipped_steps"] == 2
    state = [value for entry in trainer.optimizer.state.values() for value in entry.values()]
    assert all(tensor.cpu().isfinite().all() for tensor in (*trainer.model.parameters(), *state))
    assert not torch.equal(trainer.model.classifier.bias.cpu(), REGRESS.model("bert", **SMALL).classifier.bias)


def a_loop_stops_for_spoilt_weights():
    runtime, model = anychip.Runtime("xla"), torch.nn.Linear(1, 1)
    model, optimizer = runtime.prepare(model, torch.optim.SGD(model.parameters(), math.inf))
    with pytest.raises(anychip.AnychipError, match="spoilt the weights"):
        for _ in range(11):
            runtime.backward(model(torch.ones(1, device=runtime.device)).square().sum())
            runtime.step(optimizer)


def bf16_and_dropout_resume_exactly():
    settings = {"backend": "xla", "bf16": True, "save_strategy": "steps", "save_steps": 1, "output_dir": "dropout"}
    first, second = (build(CLASSIFY.model("bert", 0.3, **SMALL), extended(**settings), CLASSIFY.rows(12)) for _ in "12")
    dtypes = set()
    first.model.classifier.register_forward_hook(lambda _, __, out: dtypes.add((out.device.type, out.dtype)))
    first.train()
    second.train("dropout/checkpoint-1")
    assert ("xla", torch.bfloat16) in dtypes
    assert logged(second) == logged(first)
    with pytest.raises(anychip.AnychipError, match="no fp16"):
        anychip.Runtime("xla", precision="fp16")


def activation_checkpointing_repeats_dropout():
    backend = anychip.Runtime("xla").backend
    for reentrant in (True, False):
        ones = backend.move(torch.ones(64)).requires_grad_()
        kept = checkpoint(lambda values: torch.dropout(values, 0.5, True) * values, ones, use_reentrant=reentrant)
        kept.sum().backward()
        backend.end_step()
        assert torch.equal(ones.grad.cpu(), 2 * kept.detach().cpu())


def endless_compiling_is_reported():
    args = extended(backend="xla", backend_options={"pad_shapes": False}, per_device_train_batch_size=1, max_steps=3)
    rows = [{"input_ids": [3] * length, "labels": 0} for length in (2, 3, 4)]
    with mock.patch.object(compilations, "_EXPECTED", 2), pytest.warns(UserWarning, match="keeps compiling"):
        build(CLASSIFY.model("bert", **SMALL), args, Stream(rows)).train()


def a_compile_only_run_saves_and_reports_nothing():
    with mock.patch.dict(os.environ, NEURON_EXTRACT_GRAPHS_ONLY="1"):
        trainer, results = journey.run("xla", "compiled", max_steps=2, save_steps=1, logging_steps=1)
    assert (trainer.state.global_step, trainer.state.log_history, list(Path("compiled").iterdir())) == (2, [], [])
    assert not {"eval_loss", "eval_accuracy"} & results.keys()


def the_devices_own_collectives_are_asked_for_sums():
    """XLA's CPU device cannot reduce between processes, so this checks the calls against the real signature."""
    host = mock.Mock(rank=1, size=4)
    host.split.return_value = mock.Mock(rank=0, size=2)
    group = XlaCollectives(host, [[0, 1, 2, 3]], [0, 1, 2, 3], staged=False, apart=True).split([[0, 2], [1, 3]])
    with mock.patch.object(xla_model, "all_reduce", autospec=True, side_effect=xla_model.all_reduce) as reduce:
        before = metrics.counter_value("MarkStep") or 0
        group.all_reduce(torch.ones(2, device="xla"), "mean")
        assert metrics.counter_value("MarkStep") == before + 2  # So its graph holds nothing else.
        assert group.broadcast(torch.full((1,), math.nan, device="xla"), source=1).cpu().tolist() == [0]
    expected = {"groups": [[0, 2], [1, 3]], "pin_layout": False}
    assert reduce.call_args_list == [mock.call("sum", mock.ANY, scale=scale, **expected) for scale in (0.5, 1.0)]


def the_devices_own_collectives_divide_the_first_dimension():
    """The real functions record these calls, and the graph is dropped before it would run."""
    group = XlaCollectives(mock.Mock(rank=0, size=2), [[0, 2], [1, 3]], [0, 2], staged=False, apart=False)
    own = torch.ones(2, 3, device="xla")
    results = [group.all_gather_even(own), group.reduce_scatter(own, "mean"), group.all_to_all(own)]
    graph = torch_xla._XLAC._get_xla_tensors_hlo(results)
    assert [result.shape for result in results] == [(4, 3), (1, 3), (2, 3)]
    torch_xla._XLAC._clear_pending_irs(str(own.device))
    calls = [line for line in graph.splitlines() if "replica_groups={{0,2},{1,3}}" in line]
    assert all(any(f" {name}(" in call for call in calls) for name in ("all-gather", "reduce-scatter", "all-to-all"))
    assert "constant(0.5)" in graph
    assert "constrain_layout=true" not in graph


def neuron_on_xla_is_refused_on_another_pjrt_device():
    with (
        mock.patch.object(machine, "ROOT", trainium(Path("machine"), "trn1.2xlarge", 1)),
        mock.patch.object(machine, "version_of", lambda name: "2.9.0.2.13"),
        pytest.raises(anychip.AnychipError, match="needs PJRT_DEVICE=NEURON, and it is CPU"),
    ):
        anychip.Runtime("neuron")


def neuron_on_xla_starts_on_every_core():
    """torch-xla's own code prepares the environment, as it does on Trainium. The device itself is never asked for."""
    torchrun = {"TORCHELASTIC_RUN_ID": "1", "RANK": "7", "LOCAL_RANK": "7", "MASTER_ADDR": "127.0.0.1"}
    for instance, size, given, flags in [
        ("trn1.32xlarge", 32, "", "--auto-cast=none --model-type=transformer --enable-saturate-infinity"),
        ("trn2.48xlarge", 64, "--model-type generic", "--model-type generic --auto-cast=none"),
    ]:
        with (
            mock.patch.dict(
                os.environ, torchrun, WORLD_SIZE=f"{size}", LOCAL_WORLD_SIZE=f"{size}", NEURON_CC_FLAGS=given
            ),
            mock.patch.object(machine, "ROOT", trainium(Path(instance), instance, 16)),
            mock.patch.object(xla, "device_type", lambda: "NEURON"),
        ):
            neuron.configure_pjrt_environment()
            assert os.environ["NEURON_RT_VISIBLE_CORES"] == "7"
            processes, spec = (
                Processes(rank=7, size=size, local_rank=7, local_size=size),
                SimpleNamespace(name="neuron"),
            )
            context = SimpleNamespace(
                spec=spec, options=NeuronOptions(), request=Request(), processes=processes, plan=Plan()
            )
            assert xla.NeuronXlaBackend(context).capabilities.needs_verification
            assert (context.plan["cores"].value, os.environ["NEURON_CC_FLAGS"]) == (f"{size} of {size}", flags)


def a_tpu_is_verified_in_full_precision_and_trains_in_the_scripts():
    """Only the plugin is told of a TPU. XLA stays on its CPU device, which keeps the setting too."""
    backends, seen = import_module("torch_xla.backends"), []
    model = CLASSIFY.model("bert", **SMALL)

    def note(module, inputs, output):
        seen.extend([backends.get_mat_mul_precision()] * (output.device.type == "xla"))

    model.classifier.register_forward_hook(note)
    backends.set_mat_mul_precision("high")
    with mock.patch.object(xla, "device_type", lambda: "TPU"):
        trainer = build(model, extended(backend="xla"), CLASSIFY.rows(4))
        trainer.train()
    backends.set_mat_mul_precision("default")
    assert seen == ["highest", "high"]
    assert (trainer.plan["verification"].value, trainer.plan["fp32 products"].value) == ("passed", "high")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    cases = [
        stays_on_the_cpu_unasked,
        classification,
        only_saving_reads_the_model,
        measuring_and_profiling_add_no_graph_and_no_read,
        weights_that_are_not_finite_are_found_on_the_device,
        tied_weights_accumulation_and_the_users_optimizer,
        a_step_that_is_not_finite_is_masked_on_the_device,
        a_loop_stops_for_spoilt_weights,
        bf16_and_dropout_resume_exactly,
        activation_checkpointing_repeats_dropout,
        endless_compiling_is_reported,
        a_compile_only_run_saves_and_reports_nothing,
        the_devices_own_collectives_are_asked_for_sums,
        the_devices_own_collectives_divide_the_first_dimension,
        neuron_on_xla_is_refused_on_another_pjrt_device,
        neuron_on_xla_starts_on_every_core,
        a_tpu_is_verified_in_full_precision_and_trains_in_the_scripts,
    ]
    print(json.dumps({case.__name__: case() for case in cases}))
