from importlib.util import find_spec

import pytest

ON_XLA = {"ANYCHIP_BACKEND": "xla", "PJRT_DEVICE": "CPU", "USE_TORCH_XLA": "1"}


def require_torch_xla():
    if find_spec("torch_xla") is None:
        pytest.skip("needs torch-xla, which `make test-oldest` installs")
