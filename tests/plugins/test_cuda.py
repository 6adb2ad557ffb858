"""The CUDA backend's decisions, on made-up device trees and a stand-in for `torch.cuda` with its real signatures."""

import os
from unittest import mock

import pytest
import torch

import anychip
from anychip import AnychipError, Runtime
from anychip.contracts import Processes
from anychip.runtime import engine
from anychip_cuda import machine, tf32
from anychip_cuda.backend import CudaBackend
from plugins.machines import tree
from support import oracle
from support.tasks import CLASSIFY
from support.trainers import build, extended, plain


@pytest.fixture
def gpus(monkeypatch, tmp_path):
    def install(count=1, capability=(8, 0), build="CUDA", node="nvidia0"):
        tree(tmp_path, {f"dev/{node}": ""})
        for variable in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
            os.environ.pop(variable, None)
        monkeypatch.setattr(machine, "torch_build", lambda: build)
        monkeypatch.setattr(torch.version, "hip", "7.0" if build == "ROCm" else None)
        answers = {
            "is_available": True,
            "device_count": count,
            "get_device_capability": capability,
            "get_device_name": "Stand-in",
            "get_arch_list": ["gfx942"] if build == "ROCm" else ["sm_60", "sm_75", "sm_80", "sm_90a", "compute_90"],
            "set_device": None,
            "get_rng_state": torch.tensor([7], dtype=torch.uint8),
            "set_rng_state": None,
        }
        stand_in = mock.NonCallableMock(spec_set=list(answers))
        for name, answer in answers.items():
            setattr(stand_in, name, mock.create_autospec(getattr(torch.cuda, name), return_value=answer))
        # Only the backend sees it: the rest of torch must go on knowing that there is no GPU.
        seen_by_backend = mock.Mock(wraps=torch, cuda=stand_in, version=torch.version, backends=torch.backends)
        monkeypatch.setattr("anychip_cuda.backend.torch", seen_by_backend)
        monkeypatch.setattr(CudaBackend, "module", stand_in)
        return stand_in

    monkeypatch.setattr(CudaBackend, "_turned_tf32_on", False)
    with tf32.switched_off():
        torch.backends.cudnn.allow_tf32 = True  # As torch starts.
        yield install


@pytest.mark.parametrize(
    ("text", "build"),
    [
        ("cuda: Optional[str] = '12.8'\nhip: Optional[str] = None", "CUDA"),
        ("cuda: Optional[str] = None\nhip: Optional[str] = '7.0.1'", "ROCm"),
        ("__all__ = ['cuda', 'hip']\ncuda = None\nhip = None", "CPU"),
    ],
)
def test_the_build_is_read_without_importing_torch(text, build):
    assert machine.build_in(text) == build


def test_the_build_of_the_installed_torch():
    assert machine.torch_build() == ("ROCm" if torch.version.hip else "CUDA" if torch.version.cuda else "CPU")


def test_a_cuda_build_without_a_gpu_is_not_hardware(monkeypatch):
    monkeypatch.setattr(machine, "torch_build", lambda: "CUDA")
    assert (machine.probe().available, machine.probe().hardware_found) == (False, False)


@pytest.mark.parametrize(("node", "build", "wanted"), [("nvidia0", "CPU", "CUDA"), ("kfd", "CUDA", "ROCm")])
def test_a_gpu_that_torch_cannot_drive_gives_a_loud_warning(gpus, capsys, node, build, wanted):
    gpus(node=node, build=build)
    with pytest.warns(UserWarning, match=f"run goes to 'cpu'.*Install a {wanted} build"):
        assert Runtime().plan["backend cuda"].value == "passed over"
    assert "!!!!" in capsys.readouterr().err
    Runtime("cpu")
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("mask", ["", "-1"])
def test_hidden_gpus_are_the_users_choice(gpus, capsys, mask):
    gpus()
    os.environ["CUDA_VISIBLE_DEVICES"] = mask
    assert (Runtime().backend.name, capsys.readouterr().err) == ("cpu", "")


def test_it_is_chosen_automatically_with_its_capabilities(gpus):
    cuda = gpus()
    assert anychip.active_backend().name == "cuda"
    cuda.set_device.assert_not_called()
    backend = Runtime().backend
    cuda.set_device.assert_called_once_with(torch.device("cuda:0"))
    can = backend.capabilities
    assert not can.needs_verification
    assert can.fused_optimizers and can.pinned_memory and can.non_blocking_copies
    backend.set_rng_state(backend.rng_state())
    cuda.set_rng_state.assert_called_once_with(cuda.get_rng_state.return_value, backend.device)
    assert backend.is_out_of_memory(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"))
    assert not backend.is_out_of_memory(RuntimeError("CUDA error: device-side assert triggered"))


@pytest.mark.parametrize(
    ("hardware", "automatic", "bf16"),
    [
        ({"capability": (8, 6)}, "bf16", "native"),
        ({"capability": (12, 0)}, "bf16", "native"),
        ({"capability": (7, 5)}, "fp16", "emulated"),
        ({"capability": (6, 1)}, "fp32", "emulated"),
        ({"capability": (9, 4), "build": "ROCm", "node": "kfd"}, "bf16", "native"),
    ],
)
def test_precision_follows_the_gpu(gpus, hardware, automatic, bf16):
    gpus(**hardware)
    assert Runtime(precision="auto").precision == automatic
    assert f"; {bf16}:" in Runtime(precision="bf16").plan["precision"].reason
    assert Runtime(precision="fp16").plan["loss scaling"].value == "dynamic"


def test_a_gpu_without_kernels_is_refused_or_passed_over(gpus):
    gpus(capability=(7, 0))
    with pytest.raises(AnychipError, match=r"no kernels for Stand-in \(capability 7\.0\)"):
        Runtime("cuda")
    with pytest.warns(UserWarning, match="no kernels"):
        assert Runtime().backend.name == "cpu"


def test_tf32_is_off_unless_asked_for_and_off_in_trials(gpus):
    gpus()
    Runtime()
    assert not torch.backends.cuda.matmul.allow_tf32 and not torch.backends.cudnn.allow_tf32
    assert extended(tf32=True, backend_options={"device_index": 0}).device.type == "cuda"
    with anychip.active_backend().exact():
        assert not torch.backends.cuda.matmul.allow_tf32
    assert torch.backends.cuda.matmul.allow_tf32
    assert Runtime().plan["tf32"].value is torch.backends.cuda.matmul.allow_tf32 is False
    with pytest.raises(AnychipError, match="Did you mean 'tf32'"):
        Runtime(backend_options={"tf23": True})
    gpus(capability=(7, 5))
    with pytest.raises(AnychipError, match="from Ampere on"):
        Runtime(backend_options={"tf32": True})


def tf32_as_inductor_reads_it():
    return torch.get_float32_matmul_precision(), torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize(
    ("turn_on", "precision"),
    [
        (lambda: torch.set_float32_matmul_precision("high"), "high"),
        (lambda: torch.set_float32_matmul_precision("medium"), "medium"),
        (lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True), "high"),
        (lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"), "high"),
        (lambda: setattr(torch.backends, "fp32_precision", "tf32"), "high"),  # As transformers does for torch_compile.
    ],
)
def test_the_scripts_own_tf32_is_kept_but_for_probes_and_the_option(gpus, turn_on, precision):
    gpus()
    Runtime()
    turn_on()
    runtime = Runtime()
    assert (runtime.plan["tf32"].value, *tf32_as_inductor_reads_it()) == (True, precision, True)
    with runtime.backend.exact():
        assert (torch.backends.cudnn.allow_tf32, *tf32_as_inductor_reads_it()) == (False, "highest", False)
    assert tf32_as_inductor_reads_it() == (precision, True)
    Runtime(backend_options={"tf32": False})
    assert tf32_as_inductor_reads_it() == ("highest", False)
    assert torch.backends.cudnn.conv.fp32_precision != "tf32"


def test_a_stock_checkpoint_of_several_processes_holds_a_generator_for_each_gpu(gpus):
    cuda = gpus(2)
    backend = Runtime(backend_options={"device_index": 1}).backend
    backend.set_rng_state([torch.tensor([0]), torch.tensor([1])])
    cuda.set_rng_state.assert_called_once_with(torch.tensor([1]), backend.device)


@pytest.mark.parametrize(("visible", "index"), [(4, 2), (1, 0)])
def test_each_process_takes_the_gpu_of_its_local_rank_and_joins_by_nccl(gpus, monkeypatch, visible, index):
    gpus(visible)
    monkeypatch.setattr(engine, "find_processes", lambda: Processes(rank=6, size=8, local_rank=2, local_size=4))
    join = mock.create_autospec(torch.distributed.init_process_group, side_effect=RuntimeError("stand-in"))
    monkeypatch.setattr(torch.distributed, "init_process_group", join)
    monkeypatch.setattr("anychip.portable.torch_collectives.fresh_store", mock.Mock())
    with pytest.raises(AnychipError, match="could not reach the others"):
        Runtime()
    join.assert_called_once_with(
        "nccl", store=mock.ANY, rank=6, world_size=8, timeout=mock.ANY, device_id=torch.device("cuda", index)
    )
    gpus(2)
    with pytest.raises(AnychipError, match="4 processes run on this machine, but only 2 GPUs"):
        Runtime()


def test_one_process_on_several_gpus_keeps_the_stock_trainers_step(gpus, monkeypatch):
    gpus(3)
    activate = CudaBackend.activate

    def then_compute_on_the_cpu(backend):
        activate(backend)
        backend.device = torch.device("cpu")

    monkeypatch.setattr(CudaBackend, "activate", then_compute_on_the_cpu)
    rows, expected = CLASSIFY.rows(30), CLASSIFY.model("bert")
    with pytest.warns(UserWarning, match="torchrun --nproc-per-node 3"):
        trainer = build(CLASSIFY.model("bert"), plain(dataloader_pin_memory=False), rows)
    trainer.train()
    oracle.train(expected, rows, 12)
    oracle.assert_same_weights(trainer.model, expected)
