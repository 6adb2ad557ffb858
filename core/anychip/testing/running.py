"""Decides which checks run, and collects their results."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from anychip import discovery
from anychip.errors import BackendError, SettingError
from anychip.testing.catalogue import Check, selected
from anychip.testing.workers import Workers

TIMEOUT = 600.0
PROCESSES = 2


@dataclass(frozen=True, kw_only=True)
class Result:
    """The outcome of one check."""

    check: str
    #: For a check that runs more than once, what this run was for, such as a precision's name.
    case: str = ""
    status: Literal["passed", "failed", "skipped"]
    #: What was found, or why the check was skipped.
    detail: str


def check_backend(
    backend: str, *, only: Iterable[str] | None = None, processes: int = PROCESSES, timeout: float = TIMEOUT
) -> list[Result]:
    """Run the kit on an installed backend, in processes of its own.

    `only` names the checks to run, with their prerequisites. `processes=1` skips the multi-rank checks, for a
    machine with one device. A check that takes longer than `timeout` seconds fails.
    """
    return [result for _, result in run_checks({backend: selected(only)}, processes, timeout)]


def run_checks(work: Mapping[str, Sequence[Check]], processes: int, timeout: float) -> Iterator[tuple[str, Result]]:
    """Run each backend's checks and yield the results. Backends share the workers, since importing torch is slow."""
    require_runnable(work, processes, timeout)
    runs = [BackendChecks(backend) for backend in work]
    # One launch ends before the next begins, since a device may serve one process at a time.
    for size, several in ((1, False), (processes, True)):
        with Workers(size, timeout) as workers:
            for run in runs:
                checks = [check for check in work[run.backend] if check.takes_several_processes == several]
                yield from ((run.backend, result) for result in run.results(checks, workers))


def require_runnable(backends: Iterable[str], processes: int, timeout: float) -> None:
    if not isinstance(processes, int) or processes < 1 or (processes > 1 and processes % 2):
        raise SettingError(f"The kit cannot run in {processes!r} processes. Give 1, or an even number.")
    require_timeout(timeout)
    for backend in backends:
        if discovery.require_available(backend, "The conformance kit").distribution is None:
            raise BackendError(
                f"The {backend!r} backend was registered in code, and the kit runs in new processes, which would not "
                "find it. Install its plugin, as with `pip install -e`."
            )


def require_timeout(timeout: float) -> None:
    if not 0 < timeout <= 86400:
        raise SettingError(f"The timeout is {timeout}. Give a number of seconds above 0, and at most a day.")


@dataclass
class BackendChecks:
    """Runs one backend's checks, and skips those that it does not declare or whose prerequisites failed."""

    backend: str
    #: The cases of each optional check, as `start` or `hardware` found them.
    _declared: dict[str, list[str]] = field(default_factory=dict)
    #: For each check that failed or could not run, the check whose failure caused that.
    _blocked_by: dict[str, str] = field(default_factory=dict)

    def results(self, checks: Iterable[Check], workers: Workers) -> Iterator[Result]:
        return (result for result, _ in self.with_figures(checks, workers))

    def with_figures(self, checks: Iterable[Check], workers: Workers) -> Iterator[tuple[Result, dict[str, Any]]]:
        for check in checks:
            if reason := self._reason_to_skip(check, workers.size):
                yield Result(check=check.name, status="skipped", detail=reason), {}
                continue
            for case in self._declared.get(check.name, [""]):
                reply = workers.ask(f"{check.module}:{check.name.replace('-', '_')}", self.backend, case)
                self._declared.update(reply.data)
                if reply.status == "failed":
                    self._blocked_by[check.name] = check.name
                yield Result(check=check.name, case=case, status=reply.status, detail=reply.detail), reply.figures

    def _reason_to_skip(self, check: Check, processes: int) -> str | None:
        declared_by = "hardware" if "hardware" in check.needs else "start"
        if check.optional and check.name not in self._declared and declared_by not in self._blocked_by:
            return "not declared"
        if cause := next(filter(None, map(self._blocked_by.get, check.needs)), None):
            self._blocked_by[check.name] = cause
            return f"needs {cause} to pass"
        return "needs several processes" if check.takes_several_processes and processes == 1 else None
