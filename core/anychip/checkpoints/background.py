"""Completes a checkpoint on a thread. The ranks report through files, since the collectives are the training's."""

import json
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from anychip.checkpoints.parts import Entries, WriteQueue
from anychip.errors import describe

_REPORTS = "_reports"
#: The seconds after which a rank that has not reported, and has written nothing more, is taken for dead.
PATIENCE = 600.0
_PAUSE = 0.05


def report(staging: Path, rank: int, queue: WriteQueue) -> None:
    """Tell the committing rank of this rank's files, or why there are none."""
    outcome: dict[str, object]
    try:
        outcome = {"files": queue.entries()}
    except Exception as error:
        outcome = {"error": describe(error)}
    (staging / _REPORTS).mkdir(exist_ok=True)
    (unfinished := staging / _REPORTS / f"{rank}.partial").write_text(json.dumps(outcome), encoding="utf-8")
    unfinished.rename(unfinished.with_suffix(".json"))


def wait_until(staging: Path, condition: Callable[[], bool]) -> bool:
    """Wait for as long as files keep appearing. Returns whether the condition has come true."""
    deadline, files = time.monotonic() + PATIENCE, set[Path]()
    while not condition():
        with suppress(FileNotFoundError):  # It has just been published.
            if (now := set(staging.iterdir())) != files:
                deadline, files = time.monotonic() + PATIENCE, now
        if time.monotonic() > deadline:
            return False
        time.sleep(_PAUSE)
    return True


def reported_entries(staging: Path, ranks: Sequence[int]) -> Entries:
    """Wait for these ranks' reports, and remove them."""
    reports = {rank: staging / _REPORTS / f"{rank}.json" for rank in ranks}
    if not wait_until(staging, lambda: all(map(Path.exists, reports.values()))):
        silent = [rank for rank, file in reports.items() if not file.exists()]
        raise TimeoutError(f"the ranks {silent} have written nothing for {PATIENCE:.0f} s")
    entries: Entries = {}
    for rank, file in reports.items():
        if "error" in (outcome := json.loads(file.read_text(encoding="utf-8"))):
            raise OSError(f"on rank {rank}, {outcome['error']}")
        entries.update(outcome["files"])
    shutil.rmtree(staging / _REPORTS, ignore_errors=True)
    return entries
