"""Report versions, backends, the plan and a short training check, for a bug report.

Exits with status 1 if the chosen backend does not start or does not train as the CPU does.
"""

import argparse
import dataclasses
import json
import os
import platform
from typing import Any

from anychip.cli import backends, conformance
from anychip.cli.redaction import redacted
from anychip.cli.versions import package_versions
from anychip.discovery.probing import PASSED_OVER
from anychip.discovery.registry import ALLOW_LIST
from anychip.plan import format_table
from anychip.testing.catalogue import selected
from anychip.testing.running import TIMEOUT, BackendChecks, require_timeout
from anychip.testing.workers import Workers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--timeout", type=float, default=TIMEOUT, help="seconds after which a check has hung")
    parser.add_argument("--json", action="store_true", help="print a JSON object")


def run(options: argparse.Namespace) -> int:
    require_timeout(options.timeout)
    report = redacted({"format": 1, "versions": _versions(), "environment": _settings(), "backends": backends.listed()})
    if not options.json:  # The rest takes a while.
        _section("Versions", _pairs(report["versions"]))
        _section("Environment", _pairs(report["environment"]) or "No variable of anychip's is set.")
        _section("Backends", backends.table(report["backends"]))
    report.update(redacted(_try_training(options.timeout)))
    if options.json:
        print(json.dumps(report, indent=2))
    else:
        plan = [(topic, str(made["value"]), made["reason"]) for topic, made in report["plan"].items()]
        _section("Plan", format_table(("decision", "value", "reason"), plan) if plan else "None could be made.")
        _section("Training check", conformance.table(report["checks"]))
        print(_conclusion(report))
    return 0 if report["passed"] else 1


def _conclusion(report: dict[str, Any]) -> str:
    if not report["passed"]:
        return "Something is wrong: see FAILED above."
    idle = [made["reason"] for made in report["plan"].values() if made["value"] == PASSED_OVER]
    chosen = report["plan"]["backend"]["value"]
    return (
        " ".join([f"Training works on {chosen!r}, but other hardware here is unused.", *idle])
        if idle
        else "All is well."
    )


def _section(title: str, text: str) -> None:
    print(f"## {title}\n{text}\n", flush=True)


def _pairs(values: dict[str, str]) -> str:
    return "\n".join(f"{name:{max(map(len, values)) + 2}}{value}" for name, value in values.items())


def _versions() -> dict[str, str]:
    return {"python": platform.python_version(), "platform": platform.platform(), **package_versions()}


def _settings() -> dict[str, str]:
    """Report only the variables that are known, and not the options' values, which may be credentials."""
    from anychip.arguments.keywords import KEYWORDS, variable_for

    variables = (ALLOW_LIST, *map(variable_for, KEYWORDS), "OMP_NUM_THREADS")
    settings = {name: os.environ[name] for name in variables if os.environ.get(name)}
    return {name: "set" if name.endswith("_OPTIONS") else value for name, value in settings.items()}


def _try_training(timeout: float) -> dict[str, object]:
    with Workers(1, timeout) as workers:
        reply = workers.ask("listing:plan", None)
        if reply.status == "passed":
            backend, precision = (reply.data[topic]["value"] for topic in ("backend", "precision"))
            wanted = selected(["training"] if precision == "fp32" else ["training", "precision"])
            checks = [dataclasses.asdict(result) for result in BackendChecks(backend).results(wanted, workers)]
        else:
            checks = [{"check": "start", "case": "", "status": "failed", "detail": reply.detail}]
    return {"plan": reply.data, "checks": checks, "passed": all(check["status"] != "failed" for check in checks)}
