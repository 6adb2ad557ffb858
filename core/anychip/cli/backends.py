"""List the backends, and say why each is usable or not."""

import argparse
import dataclasses
import json

from anychip import discovery
from anychip.plan import format_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print a JSON list")


def run(options: argparse.Namespace) -> int:
    print(json.dumps(listed(), indent=2) if options.json else table(listed()))
    return 0


def listed() -> list[dict[str, object]]:
    return [dataclasses.asdict(info) for info in discovery.backends()]


def table(found: list[dict[str, object]]) -> str:
    rows = [
        (
            str(info["name"]),
            "yes" if info["available"] else "no",
            "-" if info["priority"] is None else str(info["priority"]),
            str(info["distribution"] or "-"),
            str(info["reason"]),
        )
        for info in found
    ]
    return format_table(("name", "available", "priority", "distribution", "reason"), rows)
