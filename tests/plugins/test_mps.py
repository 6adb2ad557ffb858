"""The MPS backend's decisions, on a made-up Mac and a stand-in for `torch.mps` with its real signatures."""

import itertools
import os
import platform
from unittest import mock

import pytest
import torch
from torch.utils import checkpoint

from anychip import AnychipError, Runtime
from anychip.contracts import Processes
from anychip.runtime import engine
from anychip_mps import machine
from anychip_mps.backend import MpsBackend
from support import oracle
from support.tasks import CLASSIFY, REGRESS, collate
from support.trainers import build, extended, plain

GIB = 2**30


@pytest.fixture
def mac(monkeypatch):
    def install(processor="arm64", macos="15.1", sysctl=("hw.optional.arm.FEAT_BF16",)):
        system = mock.create_autospec(platform)
        system.system.return_value, system.machine.return_value = "Darwin", processor
        system.mac_ver.return_value = (macos, ("", "", ""), processor)
        monkeypatch.setattr(machine, "platform", system)
        monkeypatch.setattr(machine, "sysctl", lambda name: str(int(name in sysctl)))
        mps, flags = mock.create_autospec(torch.mps), mock.create_autospec(torch.backends.mps)
        mps.recommended_max_memory.return_value, mps.driver_allocated_memory.return_value = 10 * GIB, GIB
        mps.get_rng_state.return_value = torch.tensor([7], dtype=torch.uint8)
        # Only the backend sees it, and the device that it names is the CPU.
        seen = mock.Mock(wraps=torch, mps=mps, backends=mock.Mock(mps=flags), device=lambda *_: torch.device("cpu"))
        monkeypatch.setattr("anychip_mps.backend.torch", seen)
        monkeypatch.setattr(MpsBackend, "module", mps)
        return mps

    return install


@pytest.mark.parametrize(
    ("setup", "reason", "hardware_found"),
    [
        ({"processor": "x86_64"}, "Intel processor", False),
        ({"processor": "x86_64", "sysctl": ["sysctl.proc_translated"]}, "Rosetta. Install an arm64", True),
        ({"macos": "13.6"}, "Upgrade to 14", True),
    ],
)
def test_a_mac_that_cannot_be_used_says_why(mac, setup, reason, hardware_found):
    mac(**setup)
    verdict = machine.probe()
    assert (verdict.available, verdict.hardware_found) == (False, hardware_found)
    assert reason in verdict.reason


def test_it_is_chosen_automatically_and_the_old_switches_work(mac):
    mac()
    os.environ.pop("PYTORCH_ENABLE_MPS_FALLBACK", None)
    runtime = Runtime()
    can = runtime.backend.capabilities
    assert can.needs_verification
    assert (runtime.backend.name, os.environ["PYTORCH_ENABLE_MPS_FALLBACK"]) == ("mps", "1")
    assert "too late" in runtime.plan["PYTORCH_ENABLE_MPS_FALLBACK"].reason
    assert not (can.pinned_memory or can.non_blocking_copies or can.float64)
    assert can.fused_optimizers
    assert runtime.backend.is_out_of_memory(RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)"))
    for switch, name in {"use_mps_device": "mps", "use_cpu": "cpu", "no_cuda": "cpu"}.items():
        assert build(CLASSIFY.model("bert"), extended(**{switch: True})).runtime.backend.name == name


def test_a_gpu_on_which_nothing_runs_is_passed_over_loudly(mac, monkeypatch):
    mac()
    monkeypatch.setattr(MpsBackend, "move", mock.Mock(side_effect=RuntimeError("MPS backend out of memory")))
    with pytest.warns(UserWarning, match="'mps' backend failed to start"):
        assert Runtime().backend.name == "cpu"


def test_activation_checkpointing_restores_the_gpus_generator(mac, monkeypatch):
    mps = mac()
    Runtime()
    monkeypatch.setattr(checkpoint, "_get_device_module", lambda _: mps)
    checkpoint.set_device_states([0], [mps.get_rng_state()], device_type="mps")
    mps.set_rng_state.assert_called_once_with(mps.get_rng_state.return_value)
    assert mps._initialized is True  # Else torch saves no state.


def test_several_processes_are_refused(mac, monkeypatch):
    mac()
    monkeypatch.setattr(engine, "find_processes", lambda: Processes(size=2, local_size=2))
    with pytest.raises(AnychipError, match="MPS runs in one"):
        Runtime()


def test_precision_follows_the_chip(mac):
    mac()
    assert Runtime(precision="auto").precision == "bf16"
    mac(sysctl=[])
    assert Runtime(precision="auto").precision == "fp16"


def test_half_precision_never_reaches_the_fused_attention_kernel(mac, monkeypatch):
    mac()
    expected = oracle.evaluate(CLASSIFY.model("llama"), CLASSIFY.rows(4))
    fused = mock.Mock(__name__="scaled_dot_product_attention")
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", fused)
    rows, args = CLASSIFY.rows(4), extended(bf16=True, verify=False)
    trainer = build(CLASSIFY.model("llama").bfloat16(), args, rows)
    assert trainer.train().training_loss == pytest.approx(expected, rel=0.02)
    assert (fused.call_count, trainer.plan["attention"].value) == (0, "plain operations")


def test_training_buckets_lengths_and_clears_caches_under_pressure(mac):
    mps = mac()
    mps.driver_allocated_memory.side_effect = itertools.chain([GIB, 9 * GIB], itertools.repeat(GIB))
    rows, model, expected, lengths = CLASSIFY.rows(12, longest=40), CLASSIFY.model("bert"), CLASSIFY.model("bert"), []
    model.classifier.weight.data = model.classifier.weight.data.t().contiguous().t()
    model.bert.embeddings.word_embeddings.register_forward_hook(lambda _, ids, __: lengths.append(ids[0].shape[1]))
    build(model, plain(), rows, runtime=Runtime(verify=False)).train()
    oracle.train(expected, rows, 4)
    oracle.assert_same_weights(model, expected)
    assert [length % 16 for length in lengths[-3:]] == [0, 0, 0]
    assert (mps.empty_cache.call_count, model.classifier.weight.is_contiguous()) == (1, True)


def test_float64_is_cast_with_one_warning_that_names_the_tensor(mac):
    def with_float64(rows):
        return {**collate(rows), "labels": collate(rows)["labels"].double()}

    mac()
    model = REGRESS.model("bert")
    model.register_buffer("table", torch.zeros(2, dtype=torch.float64))
    with pytest.warns(UserWarning, match="no float64") as caught:
        build(model, plain(), REGRESS.rows(12), data_collator=with_float64).train()
    named = [str(warning.message).split("'")[1] for warning in caught if "float64" in str(warning.message)]
    assert (named, model.table.dtype) == (["table", "labels"], torch.float32)
