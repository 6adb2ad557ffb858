"""`--nproc`: runs a command again under torchrun, and lets its processes say each thing once."""

import hashlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from anychip.cli.flags import parse
from anychip.errors import AnychipError, SettingError
from anychip.recipes.settings.job import Job
from anychip.recipes.settings.precedence import last_value
from anychip.recipes.settings.values import settings_of


def split_process_count(words: list[str]) -> tuple[int, list[str]]:
    """Find how many processes a flag, a config file or the repeated run asks for, and the words for each."""
    if {"-h", "--help"} & set(words):
        return 1, words
    known = settings_of(Job)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The command parses the words again, and warns then.
        sources = parse(words, known)
    launched = "LOCAL_RANK" in os.environ
    given = last_value("nproc", [sources.flags] if launched or "nproc" in sources.flags else sources.read()[0])
    processes = known["nproc"].convert("nproc", given) if given else 1
    if processes == 1:
        return 1, words
    return processes, [*words, "--nproc="] if "nproc" in sources.flags else words


def launch(processes: int, words: list[str]) -> int:
    """Run the command under torchrun, and return its exit status."""
    if "LOCAL_RANK" in os.environ:
        raise SettingError("--nproc starts torchrun, but a launcher has already started this process. Drop --nproc.")
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import main as torchrun

    # It would follow a process's message with lines on each process that it stops.
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    try:
        torchrun(
            [*prepare_rendezvous(sys.platform), f"--nproc-per-node={processes}", "--module", "--", "anychip", *words]
        )
    except ChildFailedError as failure:
        # Those that torchrun then ended have negative codes.
        rank, first = max(failure.failures.items(), key=lambda ended: (ended[1].exitcode > 0, -ended[1].timestamp))
        if first.exitcode > 0:
            return first.exitcode  # It has printed its own error.
        advice = "If memory ran out, use a smaller batch or fewer processes."
        print(f"anychip: error: Rank {rank} was ended by {first.signal_name()}. {advice}", file=sys.stderr)
        return 128 - first.exitcode
    except SignalException as stop:
        return 128 + stop.sigval
    return 0


def prepare_rendezvous(platform: str) -> list[str]:
    """Set torchrun's variables for meeting on this machine, and return its flags."""
    local = ["--rdzv-backend=c10d", "--local-addr=127.0.0.1"]
    if platform != "win32":
        return [*local, "--rdzv-endpoint=127.0.0.1:0"]  # Any free port, so that two runs can share a machine.
    # torchrun's own TCP stores need libuv, which Windows builds lack. Only a store that rank 0 opens heeds USE_LIBUV.
    os.environ.update(USE_LIBUV="0", TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")
    return [*local, "--rdzv-conf=store_type=file"]


@contextmanager
def saying_errors_once() -> Iterator[None]:
    """Exit without a word if another rank reports the same error."""
    try:
        yield
    except AnychipError as error:
        if not is_first_to_say(str(error)):
            raise SystemExit(2) from None
        raise


def is_first_to_say(message: str) -> bool:
    """Tell whether no other rank on this machine has said it. torchrun gives the ranks folders side by side."""
    if not (error_file := os.environ.get("TORCHELASTIC_ERROR_FILE")) or error_file == os.devnull:
        return True
    name = hashlib.sha256(message.encode(errors="replace")).hexdigest()
    try:
        (Path(error_file).parent.parent / name).touch(exist_ok=False)
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True
