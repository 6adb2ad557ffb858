"""Keeps a second run out of a folder. The system ends the lock with its process, so a dead run's is no obstacle."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from anychip.errors import CheckpointError

LOCK = "_anychip.lock"


@contextmanager
def locked(folder: Path, *, shown_as: Path | None = None) -> Iterator[bool]:
    """Hold the folder's lock, and yield whether its file system has locks. A refusal names `shown_as`, if given."""
    path, owner = folder.resolve() / LOCK, os.getpid()
    path.open("a").close()  # A folder that cannot be written to must not pass for one without locks.
    # A soft lock could outlive a run that is killed.
    lock = FileLock(path, timeout=0, thread_local=False, fallback_to_soft=False, on_acquired=_sign)
    try:
        lock.acquire()
    except Timeout:
        holder = ""
        with suppress(OSError):  # Windows bars reading a locked file.
            holder = path.read_text(encoding="utf-8")
        raise CheckpointError(
            f"Another run is using {shown_as or folder} ({holder or 'elsewhere'}). "
            "Wait for it to end, or choose another folder."
        ) from None
    except OSError:
        pass  # This file system has no locks.
    try:
        yield lock.is_locked
    finally:
        if os.getpid() == owner:  # A forked child leaves its parent's lock alone.
            with suppress(OSError):
                path.unlink()
            lock.release()


def _sign(descriptor: int) -> None:
    """Write who holds the lock into its file. A full disk must not cost the lock."""
    with suppress(OSError):
        os.ftruncate(descriptor, 0)
        os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
