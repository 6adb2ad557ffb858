"""Counts the cores that this process may really use. torch counts the host's, whatever the container allows."""

import math
import os
from collections.abc import Iterator
from pathlib import Path


def allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def quota_cores(root: Path = Path("/")) -> int | None:
    """The tightest CPU quota on this process's cgroup or any above it, rounded up."""
    quotas = [quota for folder in _cgroup_folders(root) if (quota := _quota_in(folder)) is not None]
    return math.ceil(min(quotas)) if quotas else None


def _cgroup_folders(root: Path) -> Iterator[Path]:
    mount = root / "sys/fs/cgroup"
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Version 2 has one tree; version 1 has one for each set of controllers.
        tree = mount / "cpu" if controllers else mount
        path = Path(group.lstrip("/"))
        yield from (tree / part for part in (path, *path.parents))


def _quota_in(folder: Path) -> float | None:
    fields = _read(folder / "cpu.max").split() or [
        _read(folder / "cpu.cfs_quota_us"),
        _read(folder / "cpu.cfs_period_us"),
    ]
    # No limit is "max" in version 2 and -1 in version 1.
    if len(fields) == 2 and all(field.isdigit() and int(field) > 0 for field in fields):
        return int(fields[0]) / int(fields[1])
    return None


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
