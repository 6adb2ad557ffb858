"""Finds the device types that torch has, or will have once it is imported, without importing it."""

import re
import sys
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

from anychip.contracts import Availability

#: The package that adds each device type to torch. transformers or accelerate imports these even if torch has not.
PACKAGES = {
    "hpu": "habana_frameworks.torch",
    "mlu": "torch_mlu",
    "musa": "torch_musa",
    "neuron": "torch_neuronx",
    "npu": "torch_npu",
    "sdaa": "torch_sdaa",
}


def device_types() -> list[str]:
    """A loaded torch knows its accelerator. Until then, what is installed has to tell."""
    found = {name for name, package in PACKAGES.items() if _is_installed(package.partition(".")[0])}
    if (torch := sys.modules.get("torch")) is None:
        found |= _extensions() | _built_in()
    elif (device := torch.accelerator.current_accelerator()) is not None:
        found.add(device.type)
    return sorted(found)


def probe(name: str) -> Availability:
    if (module := getattr(sys.modules.get("torch"), name, None)) is None:
        return Availability(True, f"torch's support for {name} is installed. A run looks for the device as it starts.")
    if not module.is_available():
        return Availability(
            False, f"torch supports {name}, but finds no such device. If there is one, check its driver."
        )
    return Availability(True, f"torch finds a device of the type {name}.")


def _is_installed(package: str) -> bool:
    return package in sys.modules or find_spec(package) is not None


def _extensions() -> set[str]:
    """The extensions that torch loads by itself, which by custom are called torch_ and the device type."""
    packages = {entry.module.partition(".")[0] for entry in entry_points(group="torch.backends")}
    return {name.removeprefix("torch_") for name in packages - set(PACKAGES.values()) if name.startswith("torch_")}


def _built_in() -> set[str]:
    spec = find_spec("torch")
    version = Path(spec.origin).with_name("version.py").read_text() if spec and spec.origin else ""
    return {"xpu"} if re.search(r"^xpu\b.*= *['\"]", version, re.MULTILINE) else set()
