"""The `anychip` command: parse, call, print. Only a command that needs torch imports it."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version

from anychip import discovery
from anychip.cli import backends, checkpoints, conformance, doctor, merge, new_plugin
from anychip.closed_pipes import tolerate_closed_output
from anychip.errors import AnychipError

#: Each module has `add_arguments(parser)` and `run(options) -> exit status`. Its docstring's first line is its help.
_COMMANDS = {
    "merge": merge,
    "backends": backends,
    "doctor": doctor,
    "checkpoints": checkpoints,
    "conformance": conformance,
    "new-plugin": new_plugin,
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="anychip", description="Train Hugging Face models on any chip.")
    parser.add_argument("--version", action="version", version=f"anychip {version('anychip')}")
    commands = parser.add_subparsers(dest="command", required=True)
    # Their flags come from transformers, or are partly a script's, so these have parsers of their own.
    commands.add_parser("train", add_help=False, help="Fine-tune a model on data files.")
    commands.add_parser("plan", add_help=False, help="Predict whether a training fits, and on which layout.")
    commands.add_parser("run", add_help=False, help="Run a training script, unchanged, on anychip.")
    for name, module in _COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        module.add_arguments(commands.add_parser(name, help=summary, description=module.__doc__))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    tolerate_closed_output()
    try:
        if words[:1] == ["train"]:
            return _train(words[1:])
        if words[:1] == ["plan"]:
            from anychip.cli.plan_command import plan

            return plan(words[1:])
        if words[:1] == ["run"]:
            from anychip.cli.run import run

            return run(words[1:])
        options = _parser().parse_args(words)
        return int(_COMMANDS[options.command].run(options))
    except AnychipError as error:
        print(f"anychip: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("anychip: interrupted", file=sys.stderr)
        return 130


def _train(words: list[str]) -> int:
    from anychip.cli.launch import launch, split_process_count

    processes, words = split_process_count(words)
    if processes > 1:
        return launch(processes, ["train", *words])
    discovery.prepare_environment()
    from anychip.cli.train import train

    train(words)
    return 0
