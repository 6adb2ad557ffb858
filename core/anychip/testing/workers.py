"""The processes in which checks run, so that a backend that crashes or hangs fails only the current check."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from queue import Empty, Queue
from typing import IO, Any, Literal

#: How long to wait for the other ranks after one has failed, which may have left them stuck in a collective.
_GRACE_SECONDS = 15.0
# `python -m` would let a file in the working folder take the place of an installed module.
_RUN_WORKER = (
    "import sys; sys.path[:] = filter(None, sys.path); import runpy; "
    "runpy.run_module('anychip.testing.worker', run_name='__main__', alter_sys=True)"
)
_LAUNCHER_PREFIXES = ("ACCELERATE_", "TORCHELASTIC_", "OMPI_COMM_WORLD_", "PMI_", "SLURM_", "PJRT_LOCAL_PROCESS_")
_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


@dataclass(frozen=True)
class Reply:
    status: Literal["passed", "failed", "skipped"]
    detail: str
    data: dict[str, Any] = field(default_factory=dict)
    figures: dict[str, Any] = field(default_factory=dict)


class Workers:
    """One worker process for each rank. `ask` starts them, and starts new ones after a crash or a hang."""

    def __init__(self, size: int, timeout: float, variables: Mapping[str, str] | None = None) -> None:
        self.size, self._timeout, self._variables = size, timeout, variables or {}
        self._processes: list[subprocess.Popen[str]] = []

    def __enter__(self) -> "Workers":
        self._scratch = tempfile.TemporaryDirectory(prefix="anychip-", ignore_cleanup_errors=True)
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self._stop(patience=0 if error else _GRACE_SECONDS)
        self._scratch.cleanup()

    def ask(self, function: str, backend: str | None, case: str = "") -> Reply:
        """Run a function of `checks`, given as "module:name", on every rank, and return the first failure if any."""
        if not self._processes:
            self._start()
        folder = tempfile.mkdtemp(dir=self._scratch.name)
        request = json.dumps({"function": function, "backend": backend, "case": case, "folder": folder})
        for process in self._processes:
            with suppress(OSError):  # Its reader reports a process that has ended.
                print(request, file=process.stdin, flush=True)
        replies, lost = self._collect()
        if lost:
            self._stop(patience=0)
        for rank, reply in replies.items():
            if reply.status == "failed":
                return reply if self.size == 1 else Reply("failed", f"rank {rank}: {reply.detail}")
        if lost:
            return Reply("failed", f"it hung: no answer in {self._timeout:g} s. If it is only slow, raise the timeout")
        return replies[0]

    def replace(self) -> None:
        """Give the next check new processes."""
        self._stop(patience=_GRACE_SECONDS)

    def _collect(self) -> tuple[dict[int, Reply], bool]:
        """Return the replies in order of arrival, and whether a worker has exited or hung."""
        replies: dict[int, Reply] = {}
        deadline = time.monotonic() + self._timeout
        while len(replies) < self.size:
            try:
                rank, line = self._lines.get(timeout=max(deadline - time.monotonic(), 0))
            except Empty:
                return replies, True
            if line is None:
                return {**replies, rank: Reply("failed", self._describe_crash(rank))}, True
            replies[rank] = Reply(**json.loads(line))
            if replies[rank].status == "failed":
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        return replies, False

    def _log(self, rank: int) -> Path:
        return Path(self._scratch.name, f"rank-{rank}.log")

    def _describe_crash(self, rank: int) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._processes[rank].wait(_GRACE_SECONDS)
        output = " ".join(self._log(rank).read_text(errors="replace").strip().splitlines()[-3:])[-400:]
        return f"it crashed with exit status {self._processes[rank].returncode}" + (f": {output}" if output else "")

    def _start(self) -> None:
        self._lines: Queue[tuple[int, str | None]] = Queue()
        for rank, environment in enumerate(_environments(self.size)):
            with self._log(rank).open("w") as log:
                process = subprocess.Popen(
                    [sys.executable, "-c", _RUN_WORKER],
                    env={**environment, **self._variables},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    text=True,
                    errors="replace",
                )
            self._processes.append(process)
            threading.Thread(target=_read, args=(rank, process.stdout, self._lines), daemon=True).start()

    def _stop(self, patience: float) -> None:
        for process in self._processes:
            with suppress(OSError):
                if process.stdin:
                    process.stdin.close()
        for process in self._processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(patience)
            process.kill()
            process.wait()
        self._processes = []


def _read(rank: int, stream: IO[str], lines: "Queue[tuple[int, str | None]]") -> None:
    with stream:
        for line in stream:
            if line.startswith('{"status"'):  # Something may have printed while Python started.
                lines.put((rank, line))
    lines.put((rank, None))


def _environments(size: int) -> list[dict[str, str]]:
    """Build each rank's environment as torchrun would, without the variables of this process's own launcher."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name not in _LAUNCHER_VARIABLES and not name.startswith(_LAUNCHER_PREFIXES)
    }
    inherited["PYTHONPATH"] = os.pathsep.join(entry or str(Path.cwd()) for entry in sys.path)
    if size == 1:
        return [inherited]
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    shared = {"OMP_NUM_THREADS": "1", **inherited, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    shared.update(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size), GROUP_RANK="0", TORCHELASTIC_RUN_ID="conformance")
    return [{**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(size)]
