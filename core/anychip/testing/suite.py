"""The kit as pytest tests."""

from collections.abc import Mapping
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, ClassVar

from anychip.errors import SettingError
from anychip.testing.catalogue import CHECKS, selected
from anychip.testing.running import TIMEOUT, Result, check_backend

if TYPE_CHECKING:
    from pytest import Metafunc


class Conformance:
    """Makes a pytest test of each check. Subclass it under a name that starts with `Test`, and set `backend`."""

    backend: ClassVar[str] = ""
    processes: ClassVar[int] = 2
    timeout: ClassVar[float] = TIMEOUT
    #: Checks that are known to fail, each with its reason. One of them that passes fails the test.
    expected_failures: ClassVar[Mapping[str, str]] = {}

    def pytest_generate_tests(self, metafunc: "Metafunc") -> None:
        if metafunc.function.__name__ != "test_conformance":
            return
        if not self.backend:
            raise SettingError(f'{type(self).__name__} names no backend. Give the class `backend = "its-name"`.')
        if self.expected_failures:
            selected(self.expected_failures)  # Refuses a misspelt name.
        pytest = import_module("pytest")
        marks = {name: pytest.mark.xfail(reason=why, strict=True) for name, why in self.expected_failures.items()}
        metafunc.parametrize("check", [pytest.param(name, marks=marks.get(name, ())) for name in CHECKS])

    def test_conformance(self, check: str) -> None:
        pytest = import_module("pytest")
        results = [result for result in _results(self.backend, self.processes, self.timeout) if result.check == check]
        if faults := [f"{result.case or check}: {result.detail}" for result in results if result.status == "failed"]:
            pytest.fail("\n".join(faults), pytrace=False)
        if all(result.status == "skipped" for result in results):
            pytest.skip(results[0].detail)


@cache
def _results(backend: str, processes: int, timeout: float) -> list[Result]:
    """Run all checks at the first test and cache the results, so that the checks share their workers."""
    return check_backend(backend, processes=processes, timeout=timeout)
