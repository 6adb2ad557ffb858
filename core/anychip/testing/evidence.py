"""Runs all that goes into a report: the kit, the jobs and the race."""

import dataclasses
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from anychip.testing.catalogue import CHECKS, REPORT_CHECKS, Check, selected
from anychip.testing.running import PROCESSES, BackendChecks
from anychip.testing.workers import Workers

#: A report that is cut short should name its device, and running out of memory may leave that unusable.
_PLACE = {"probe": -1, "start": -1, "hardware": -1, "out-of-memory": 1}


def report_checks(only: Iterable[str] | None) -> list[Check]:
    """Return the named checks and their prerequisites, or all, in running order. `hardware` is always among them."""
    checks = selected(None if only is None else [*only, "hardware"], {**CHECKS, **REPORT_CHECKS})
    return sorted(checks, key=lambda check: _PLACE.get(check.name, 0))


def gather(backend: str, checks: Sequence[Check], processes: int | None, timeout: float) -> Iterator[dict[str, Any]]:
    """Yield each result as JSON data, as soon as it is known. Without `processes`, one device gets one process."""
    run, devices = BackendChecks(backend), None

    def launch(size: int, wanted: Iterable[Check]) -> Iterator[dict[str, Any]]:
        with Workers(size, timeout, _variables()) as workers:
            started = time.monotonic()
            for result, figures in run.with_figures(wanted, workers):
                yield {
                    **dataclasses.asdict(result),
                    "seconds": round(time.monotonic() - started, 1),
                    "figures": figures,
                }
                if result.status == "failed":  # After a kernel's fault, a device may fail every call of that process.
                    workers.replace()
                started = time.monotonic()

    alone = [check for check in checks if not check.takes_several_processes]
    for result in launch(1, (check for check in alone if check.name != "race")):
        devices = result["figures"].get("count") if result["check"] == "hardware" else devices
        yield result
    yield from launch(1, (check for check in alone if check.name == "race"))
    size = processes or (1 if devices == 1 else PROCESSES)
    yield from launch(size, (check for check in checks if check.takes_several_processes))


def _variables() -> dict[str, str]:
    """Keep the libraries off the Hub, and leave anychip's settings at their defaults."""
    from anychip.arguments.keywords import KEYWORDS, variable_for

    unset = KEYWORDS.keys() - {"backend_options", "plugin_options"}
    return {"HF_HUB_OFFLINE": "1", **{variable_for(name): "" for name in unset}}
