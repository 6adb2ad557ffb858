"""`--nproc`: runs a command again under torchrun."""

import argparse
import os

from anychip.errors import SettingError


def add_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--nproc", type=int, default=1, help="Train in this many processes on this machine.")


def split_process_count(words: list[str]) -> tuple[int, list[str]]:
    parser = argparse.ArgumentParser(prog="anychip train", add_help=False, allow_abbrev=False)
    add_flag(parser)
    found, rest = parser.parse_known_args(words)
    if found.nproc < 1:
        raise SettingError(f"--nproc is {found.nproc}. Give 1 or more.")
    if found.nproc > 1 and "LOCAL_RANK" in os.environ:
        raise SettingError("--nproc starts torchrun, but a launcher has already started this process. Drop --nproc.")
    return found.nproc, rest


def launch(processes: int, words: list[str]) -> int:
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import main as torchrun

    # Port 0 takes any free one, so that two runs can share a machine.
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    try:
        torchrun([*rendezvous, f"--nproc-per-node={processes}", "--module", "--", "anychip", *words])
    except ChildFailedError as failure:
        # The process has printed its own error.
        return max(failure.get_first_failure()[1].exitcode, 1)
    except SignalException as stop:
        return 128 + stop.sigval
    return 0
