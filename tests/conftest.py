import os

# With torch-xla installed, the stock Trainer that we compare with would leave the CPU.
os.environ["USE_TORCH_XLA"] = "0"
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest

from anychip.discovery import registry
from anychip.runtime import parts

pytest.register_assert_rewrite("support")


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    """Each test has its own plugins, environment and working folder."""
    environment = dict(os.environ)
    for name in environment:
        if name.startswith("ANYCHIP_"):
            del os.environ[name]
    monkeypatch.setattr(parts, "_newest_backend", None)
    monkeypatch.chdir(tmp_path)
    registry._registry.cache_clear()
    yield
    os.environ.clear()
    os.environ.update(environment)
