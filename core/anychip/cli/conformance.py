"""Check that a backend does all that it declares.

Exits with status 1 if a check fails.
"""

import argparse
import dataclasses
import json
import sys
from collections import Counter

from anychip.plan import format_table
from anychip.testing.catalogue import CHECKS, selected
from anychip.testing.running import TIMEOUT, run_checks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("backend", help="a name from `anychip backends`")
    parser.add_argument(
        "--only",
        action="append",
        metavar="CHECK",
        help=f"run this check and those that it needs; may be repeated. The checks: {', '.join(CHECKS)}",
    )
    parser.add_argument("--nproc", type=int, default=2, help="processes to communicate between; 1 skips that")
    parser.add_argument("--timeout", type=float, default=TIMEOUT, help="seconds after which a check has hung")
    parser.add_argument("--json", action="store_true", help="print a JSON object")


def run(options: argparse.Namespace) -> int:
    results = []
    for _, result in run_checks({options.backend: selected(options.only)}, options.nproc, options.timeout):
        results.append(dataclasses.asdict(result))
        _show_progress(f"{len(results)} done, the last was {result.check}")
    _show_progress("")
    counts = Counter(result["status"] for result in results)
    if options.json:
        report = {"format": 1, "backend": options.backend, "passed": not counts["failed"], "results": results}
        print(json.dumps(report, indent=2))
    else:
        totals = ", ".join(f"{counts[status]} {status}" for status in ("passed", "failed", "skipped"))
        print(f"{table(results)}\n\n{options.backend}: {totals}")
        if any(result["check"] == "collectives" and result["status"] == "failed" for result in results):
            print(f"The checks between processes need {options.nproc} devices. With only one, pass --nproc 1.")
    return 1 if counts["failed"] else 0


def _show_progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r{text:60}\r", end="", file=sys.stderr, flush=True)


def table(results: list[dict[str, str]]) -> str:
    rows = [
        (f"{result['check']} {result['case']}".strip(), result["status"].replace("failed", "FAILED"), result["detail"])
        for result in results
    ]
    return format_table(("check", "result", "detail"), rows)
