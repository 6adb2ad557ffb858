"""Looks for Apple silicon under a macOS that torch supports, without importing torch."""

import platform
import subprocess

from anychip.contracts import Availability

_OLDEST_MACOS = 14  # From torch 2.9.


def probe() -> Availability:
    if platform.system() != "Darwin":
        return Availability(False, "This is not a Mac. MPS needs one with Apple silicon.")
    if platform.machine() != "arm64":
        if sysctl("sysctl.proc_translated") != "1":
            return Availability(False, "This Mac has an Intel processor. MPS needs Apple silicon.")
        return Availability(
            False, "This Python is an Intel build that runs under Rosetta. Install an arm64 one.", hardware_found=True
        )
    version = platform.mac_ver()[0]
    if int(version.partition(".")[0] or _OLDEST_MACOS) < _OLDEST_MACOS:
        return Availability(
            False, f"This is macOS {version}. Upgrade to {_OLDEST_MACOS} or later for MPS.", hardware_found=True
        )
    return Availability(True, f"Found Apple silicon under macOS {version}.")


def sysctl(name: str) -> str:
    try:
        return subprocess.run(["/usr/sbin/sysctl", "-n", name], capture_output=True, text=True).stdout.strip()
    except OSError:
        return ""
