"""Describes the device for a report, and says which jobs it can run."""

import dataclasses
import platform
import re
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from anychip.contracts import CollectivesOffer, PrecisionOffer, SpeedupOffer
from anychip.testing.checks import CheckJob
from anychip.testing.checks.device_basics import offers_of


def hardware(job: CheckJob) -> str:
    runtime = job.runtime()
    backend, device = runtime.backend, runtime.device
    offers = sorted(offers_of("anychip_precisions", PrecisionOffer, backend), key=lambda offer: offer.priority)
    support = {offer.name: offer.support for offer in offers}
    precisions = ["fp32", *sorted(name for name in support.keys() - {"fp32"} if support[name] != "unsupported")]
    cases = {f"{name}-job": precisions for name in ("training", "evaluation", "resume", "lora")}
    if offers_of("anychip_speedups", SpeedupOffer, backend):
        cases["speedups-job"] = precisions
    if offers_of("anychip_collectives", CollectivesOffer, backend):
        cases["two-rank-job"] = precisions
    if "bf16" in precisions:
        cases.update({"bf16-weights-job": ["fp32", "bf16"], "race": ["bert", "llama"]})
    job.data.update(cases)
    job.figures.update(
        device=device.type,
        name=_device_name(device),
        count=_device_count(device),
        host=_processor_name(),
        torch_build={
            name: each for name, each in vars(torch.version).items() if isinstance(each, str) and name[0] != "_"
        },
        precisions=support,
        capabilities=dataclasses.asdict(backend.capabilities),
        plan=runtime.plan.to_dict(),
    )
    return f"{job.figures['name'] or device}, in {', '.join(precisions)}"


def _ask(owner: object, device: torch.device, function: str, *arguments: object) -> Any:
    """Call a function of torch's module for the device. One that is missing or fails must not cost the report."""
    with suppress(Exception):
        return getattr(getattr(owner, device.type), function)(*arguments)
    return None


def _device_name(device: torch.device) -> str | None:
    if device.type == "cpu":
        return _processor_name()
    name = _ask(torch, device, "get_device_name", device.index or 0) or _ask(torch.backends, device, "get_name")
    return str(name) if name else None


def _device_count(device: torch.device) -> int | None:
    """Return `None` where torch cannot say, and for the host, which any number of ranks can share."""
    return None if device.type == "cpu" else _ask(torch, device, "device_count") or None


def _processor_name() -> str:
    """Python's own answer is only the architecture, except on Windows."""
    with suppress(OSError, subprocess.SubprocessError):
        if platform.system() == "Darwin":
            return subprocess.check_output(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return found[1]
    return platform.processor() or platform.machine()
