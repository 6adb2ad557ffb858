"""The decisions of the backend for any accelerator, on made-up packages and stand-ins for torch's device modules."""

import json
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import anychip
import anychip_accelerator as plugin
from anychip import AnychipError, Runtime
from anychip.contracts import Processes
from anychip.runtime import engine
from anychip_accelerator import machine
from anychip_accelerator.backend import half_precision_support
from anychip_accelerator.machine import device_types
from plugins.machines import tree
from support.plugins import python, register_backend


@pytest.fixture
def accelerator(monkeypatch):
    """Makes torch report a device, whose module has the signatures of `torch.xpu`. Nothing runs on it."""

    def install(name="xpu", count=1):
        module = mock.create_autospec(torch.xpu, instance=True)
        module.is_available.return_value, module.device_count.return_value = count > 0, count
        module.current_device.return_value = 0
        monkeypatch.setattr(torch, name, module, raising=False)
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device(name))
        monkeypatch.setattr(machine, "device_types", device_types)
        return module

    return install


def listed():
    return [(found.name, found.priority) for found in anychip.backends() if found.available]


def as_rank(monkeypatch, local_rank, local_size):
    processes = Processes(rank=local_rank, size=local_size, local_rank=local_rank, local_size=local_size)
    monkeypatch.setattr(engine, "find_processes", lambda: processes)


def test_devices_are_listed_without_importing_torch_or_a_vendors_package(tmp_path):
    loud = "raise SystemError('imported')"
    files = {"torch/__init__.py": loud, "torch/version.py": "xpu: Optional[str] = '20250101'", "torch_npu.py": loud}
    files["torch_acme-1.dist-info/METADATA"] = "Name: torch-acme\nVersion: 1"
    files["torch_acme-1.dist-info/entry_points.txt"] = "[torch.backends]\na = torch_acme:load\nb = profiler:load"
    found = json.loads(python("-m", "anychip", "backends", "--json", PYTHONPATH=tree(tmp_path, files)).stdout)
    assert [each["name"] for each in found if each["priority"] == 1 and each["available"]] == ["acme", "npu", "xpu"]


def test_the_device_that_torch_knows_is_chosen_and_verified(accelerator):
    accelerator()
    backend = anychip.active_backend()
    assert (backend.name, backend.device, backend.capabilities.needs_verification) == (
        "xpu",
        torch.device("xpu:0"),
        True,
    )
    assert backend.is_out_of_memory(RuntimeError("XPU out of memory. Tried to allocate 2.00 GiB"))


def test_a_build_without_its_device_goes_to_the_cpu_quietly_as_the_stock_trainer_does(accelerator, capsys):
    accelerator(count=0)
    assert (Runtime().backend.name, capsys.readouterr().err) == ("cpu", "")
    with pytest.raises(AnychipError, match="finds no such device.*check its driver"):
        Runtime("xpu")


def test_a_package_that_fails_to_load_gives_a_loud_warning(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tree(tmp_path, {"torch_npu.py": "raise ImportError('libhccl.so is missing')"}))
    monkeypatch.setattr(machine, "device_types", device_types)
    with pytest.warns(UserWarning, match="'npu' backend failed to start.*libhccl.so"):
        assert Runtime().backend.name == "cpu"


def test_a_device_on_which_nothing_runs_is_an_error(accelerator):
    module = accelerator()
    with pytest.raises(AnychipError, match="'xpu' backend failed to take its device"):
        Runtime()
    module.set_device.assert_called_once_with(torch.device("xpu:0"))


@pytest.mark.parametrize(
    ("name", "settings", "left"),
    [
        ("xpu", {"priority": -1}, [("xpu", -1)]),
        ("arc", {"priority": 1, "device_type": "xpu"}, [("arc", 1)]),
        ("arc", {"device_type": "xpu", "available": False}, []),
        ("other", {}, [("other", 50), ("xpu", 1)]),
    ],
)
def test_a_vendors_own_plugin_has_the_device_to_itself(accelerator, name, settings, left):
    accelerator()
    register_backend(name, **settings)
    assert [found for found in listed() if found[0] not in ("cpu", "xla")] == left


def test_it_offers_nothing_to_a_vendors_backend_of_the_same_name(accelerator):
    accelerator()
    register_backend("xpu")
    with pytest.raises(AnychipError, match="'bf16', which the 'xpu' backend does not support"):
        Runtime(precision="bf16")


@pytest.mark.parametrize("name", ["cuda", "mps"])
def test_a_device_that_a_built_in_plugin_has_refused_is_not_served(accelerator, name):
    accelerator(name)
    assert name not in dict(listed())


@pytest.mark.parametrize(("name", "visible", "index"), [("xpu", 4, 2), ("xpu", 1, 0), ("hpu", 8, 0)])
def test_each_rank_takes_its_own_device(accelerator, monkeypatch, name, visible, index):
    accelerator(name, visible)
    as_rank(monkeypatch, 2, 4)
    with mock.patch("anychip_accelerator.backend.import_module") as imported:
        assert anychip.active_backend().device == torch.device(name, index)
    assert (mock.call("habana_frameworks.torch.distributed.hccl") in imported.mock_calls) == (name == "hpu")


def test_more_ranks_than_devices_are_refused(accelerator, monkeypatch):
    accelerator(count=2)
    as_rank(monkeypatch, 0, 4)
    with pytest.raises(AnychipError, match="only 2 xpu devices.*--nproc-per-node 2"):
        Runtime()


@pytest.mark.parametrize(("built", "transport", "fully_shard"), [(True, "xccl", True), (False, "gloo", False)])
def test_ranks_use_the_default_transport_or_else_the_host(accelerator, monkeypatch, built, transport, fully_shard):
    accelerator()
    monkeypatch.setattr(torch.distributed, "is_xccl_available", lambda: built)
    backend = anychip.active_backend()
    assert [offer.name for offer in plugin.anychip_collectives(backend)] == [transport]
    assert [offer.fully_shard for offer in plugin.anychip_model_parallel(backend)] == [fully_shard]


@pytest.mark.parametrize(
    ("name", "functions", "support"),
    [
        ("xpu", {"is_bf16_supported": lambda including_emulation=True: True}, ["native", "native"]),
        ("xpu", {"is_bf16_supported": lambda including_emulation=True: including_emulation}, ["emulated", "native"]),
        ("hpu", {"is_bf16_supported": lambda: False}, ["unsupported", "native"]),
        ("privateuseone", {"get_amp_supported_dtype": lambda: [torch.float16]}, ["unsupported", "native"]),
        ("privateuseone", {}, ["unsupported", "unsupported"]),
    ],
)
def test_precisions_follow_the_devices_module(monkeypatch, name, functions, support):
    monkeypatch.setattr(torch, name, SimpleNamespace(**functions), raising=False)
    assert [half_precision_support(precision, name)[0] for precision in ("bf16", "fp16")] == support
