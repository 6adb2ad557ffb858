import gc
import os
import signal
from types import SimpleNamespace

# With torch-xla installed, the stock Trainer that we compare with would leave the CPU.
os.environ["USE_TORCH_XLA"] = "0"
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest

from anychip.discovery import registry
from anychip.runtime import engine
from anychip_accelerator import machine as accelerator
from anychip_cuda import machine as cuda
from anychip_mps import machine as mps
from anychip_neuron import machine as neuron

pytest.register_assert_rewrite("support")
# A shell starts its background jobs with Ctrl-C ignored, and the processes that tests launch would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """The stock Trainer collects garbage in each run, which with torch and transformers in view takes half a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    """Each test has its own plugins, environment and working folder, on a machine without accelerators."""
    environment = dict(os.environ)
    for name in environment:
        if name.startswith("ANYCHIP_"):
            del os.environ[name]
    monkeypatch.setattr(engine, "_active", None)
    os.environ.pop("PJRT_DEVICE", None)
    monkeypatch.setattr(accelerator, "device_types", list)
    monkeypatch.setattr(cuda, "ROOT", tmp_path)
    monkeypatch.setattr(neuron, "ROOT", tmp_path)
    monkeypatch.setattr(neuron, "version_of", {}.get)
    monkeypatch.setattr(mps, "platform", SimpleNamespace(system=lambda: "Linux"))
    monkeypatch.chdir(tmp_path)
    os.environ["HF_DATASETS_CACHE"] = str(tmp_path / ".cache")
    registry._registry.cache_clear()
    yield
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture
def without_speedups(isolated):
    """For comparing weights bit by bit with another library's."""
    os.environ["ANYCHIP_SPEEDUPS"] = "0"


@pytest.fixture
def undrawn(monkeypatch):
    """Drawing a run's curves takes longer than a tiny run does, so a stand-in leaves an empty file."""
    monkeypatch.setattr("anychip.recipes.curves.save", lambda logs, title, folder: (folder / "curves.png").touch())
