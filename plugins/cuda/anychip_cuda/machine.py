"""Looks for a GPU, and for a build of torch that can drive it, without importing torch."""

import os
import re
from importlib.util import find_spec
from pathlib import Path

from anychip.contracts import Availability

ROOT = Path("/")
_MASKS = {
    "NVIDIA": ("CUDA_VISIBLE_DEVICES",),
    "AMD": ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
}
_BUILDS = {"NVIDIA": "CUDA", "AMD": "ROCm"}


def probe() -> Availability:
    makers = _makers()
    if not makers:
        return Availability(
            False, "No NVIDIA or AMD GPU was found. If there is one, install its driver; in Docker, pass --gpus all."
        )
    build = torch_build()
    maker = next((maker for maker in makers if _BUILDS[maker] == build), makers[0])
    for variable in _MASKS[maker]:
        if (mask := os.environ.get(variable)) is not None and mask.split(",")[0].strip() in ("", "-1"):
            return Availability(False, f"{variable}={mask!r} hides every GPU. Unset it to use them.")
    if build != _BUILDS[maker]:
        return Availability(
            False,
            f"There is an {maker} GPU, but the installed torch is a {build} build. Install a {_BUILDS[maker]} build; "
            "https://pytorch.org/get-started/locally/ gives the command.",
            hardware_found=True,
        )
    return Availability(True, f"Found an {maker} GPU, and a {build} build of torch.")


def _makers() -> list[str]:
    # WSL and Windows have no device nodes, only the driver's library.
    drivers = [ROOT / "usr/lib/wsl/lib/libcuda.so.1", Path(os.environ.get("SYSTEMROOT", ROOT), "System32/nvcuda.dll")]
    nvidia = any(ROOT.glob("dev/nvidia[0-9]*")) or any(path.exists() for path in (*drivers, ROOT / "dev/nvhost-gpu"))
    return ["NVIDIA"] * nvidia + ["AMD"] * (ROOT / "dev/kfd").exists()


def torch_build() -> str:
    spec = find_spec("torch")
    return build_in(Path(spec.origin).with_name("version.py").read_text() if spec and spec.origin else "")


def build_in(version_module: str) -> str:
    for name, build in {"hip": "ROCm", "cuda": "CUDA"}.items():
        if re.search(rf"^{name}\b.*= *['\"]", version_module, re.MULTILINE):
            return build
    return "CPU"
