"""Check that a backend does all that it declares.

Exits with status 1 if a check fails.
"""

import argparse
import dataclasses
import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from anychip.cli.report_file import ReportFile
from anychip.plan import format_table
from anychip.testing.catalogue import CHECKS, REPORT_CHECKS, selected
from anychip.testing.evidence import gather, report_checks
from anychip.testing.running import PROCESSES, TIMEOUT, require_runnable, run_checks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("backend", help="a name from `anychip backends`")
    parser.add_argument(
        "--only",
        action="append",
        metavar="CHECK",
        help=f"run this check and those that it needs; may be repeated. The checks: {', '.join(CHECKS)}",
    )
    parser.add_argument(
        "--report",
        type=Path,
        metavar="FILE",
        help=f"also run {', '.join(REPORT_CHECKS)}, and write versions and results to FILE, without secrets",
    )
    parser.add_argument(
        "--nproc",
        type=int,
        help=f"processes to communicate between; 1 skips that. Default: {PROCESSES}, or 1 for a report on one device",
    )
    parser.add_argument("--timeout", type=float, default=TIMEOUT, help="seconds after which a check has hung")
    parser.add_argument("--json", action="store_true", help="print a JSON object")


def run(options: argparse.Namespace) -> int:
    report = _run_kit(options) if options.report is None else _write_report(options)
    _show_progress("")
    results = report["results"]
    if options.json:
        print(json.dumps(report, indent=2))
    else:
        counts = Counter(result["status"] for result in results)
        totals = ", ".join(f"{counts[status]} {status}" for status in ("passed", "failed", "skipped"))
        print(f"{table(results)}\n\n{options.backend}: {totals}")
        if any(result["check"] == "collectives" and result["status"] == "failed" for result in results):
            print(f"The checks between processes need {_processes(options)} devices. With only one, pass --nproc 1.")
        if options.report:
            print(f"The report is in {options.report}.")
    return 0 if report["passed"] else 1


def _processes(options: argparse.Namespace) -> int:
    return PROCESSES if options.nproc is None else int(options.nproc)


def _run_kit(options: argparse.Namespace) -> dict[str, Any]:
    results = []
    for _, result in run_checks({options.backend: selected(options.only)}, _processes(options), options.timeout):
        results.append(dataclasses.asdict(result))
        _show_progress(f"{len(results)} done, the last was {result.check}")
    passed = all(result["status"] != "failed" for result in results)
    return {"format": 1, "backend": options.backend, "passed": passed, "results": results}


def _write_report(options: argparse.Namespace) -> dict[str, Any]:
    checks = report_checks(options.only)
    require_runnable([options.backend], _processes(options), options.timeout)
    file = ReportFile(options.report, options.backend, options.only)
    for done, result in enumerate(gather(options.backend, checks, options.nproc, options.timeout), 1):
        file.add(result)
        _show_progress(f"{done} done, the last was {result['check']}")
    file.finish()
    return file.contents


def _show_progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r{text:60}\r", end="", file=sys.stderr, flush=True)


def table(results: list[dict[str, str]]) -> str:
    rows = [
        (f"{result['check']} {result['case']}".strip(), result["status"].replace("failed", "FAILED"), result["detail"])
        for result in results
    ]
    return format_table(("check", "result", "detail"), rows)
