"""The `anychip` command: parse, call, print. Only a command that needs torch imports it."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from anychip import discovery
from anychip.errors import AnychipError
from anychip.plan import format_table


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="anychip", description="Train Hugging Face models on any chip.")
    parser.add_argument("--version", action="version", version=f"anychip {version('anychip')}")
    commands = parser.add_subparsers(dest="command", required=True)
    listing = commands.add_parser("backends", help="list the backends, and say why each is usable or not")
    listing.add_argument("--json", action="store_true", help="print a JSON list")
    saved = commands.add_parser("checkpoints", help="list a folder's checkpoints, and verify each")
    saved.add_argument("folder", type=Path)
    saved.add_argument("--json", action="store_true", help="print a JSON list")
    commands.add_parser("train", add_help=False, help="fine-tune a model on data files")

    words = list(sys.argv[1:] if argv is None else argv)
    try:
        if words[:1] == ["train"]:
            return _train(words[1:])
        found = parser.parse_args(words)
        if found.command == "checkpoints":
            from anychip.cli.checkpoints import list_checkpoints

            return list_checkpoints(found.folder, found.json)
        _print_backends(found.json)
    except AnychipError as error:
        print(f"anychip: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("anychip: interrupted", file=sys.stderr)
        return 130
    return 0


def _train(words: list[str]) -> int:
    from anychip.cli.launch import launch, split_process_count

    processes, words = split_process_count(words)
    if processes > 1:
        return launch(processes, ["train", *words])
    discovery.prepare_environment()
    from anychip.cli.train import train

    train(words)
    return 0


def _print_backends(as_json: bool) -> None:
    found = discovery.backends()
    if as_json:
        print(json.dumps([dataclasses.asdict(info) for info in found], indent=2))
        return
    rows = [
        (
            info.name,
            "yes" if info.available else "no",
            "-" if info.priority is None else str(info.priority),
            info.distribution or "-",
            info.reason,
        )
        for info in found
    ]
    print(format_table(("name", "available", "priority", "distribution", "reason"), rows))
