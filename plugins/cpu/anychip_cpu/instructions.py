"""Reads the processor's instruction set, to tell whether it has native half precision."""

import subprocess
import sys
from functools import cache
from pathlib import Path

from anychip.contracts import Support

# Linux's names for x86 and Arm, then macOS's. x86's f16c only converts, so it does not count.
_INSTRUCTIONS = {
    "bf16": ("avx512_bf16", "amx_bf16", "bf16", "FEAT_BF16"),
    "fp16": ("avx512_fp16", "amx_fp16", "asimdhp", "FEAT_FP16"),
}


def half_precision_support(precision: str) -> tuple[Support, str]:
    features = processor_features()
    for instruction in _INSTRUCTIONS[precision]:
        if instruction in features:
            return "native", f"the processor has {instruction}"
    if not features:
        return "emulated", "the processor's instruction set could not be read; it may be far slower than fp32"
    return "emulated", f"the processor has no {precision} instructions, so it is far slower than fp32"


@cache
def processor_features() -> frozenset[str]:
    try:
        if sys.platform == "darwin":
            listing = subprocess.run(["sysctl", "hw.optional"], capture_output=True, text=True, check=False)
            return features_in_sysctl(listing.stdout)
        return features_in_cpuinfo(Path("/proc/cpuinfo").read_text())
    except OSError:
        return frozenset()


def features_in_cpuinfo(text: str) -> frozenset[str]:
    for line in text.splitlines():
        key, _, value = line.partition(":")
        if key.strip() in ("flags", "Features"):
            return frozenset(value.split())
    return frozenset()


def features_in_sysctl(text: str) -> frozenset[str]:
    entries = (line.partition(":") for line in text.splitlines())
    return frozenset(key.rpartition(".")[2] for key, _, value in entries if value.strip() == "1")
