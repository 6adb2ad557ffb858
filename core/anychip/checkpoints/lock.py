"""Keeps a second run out of a folder. The system ends the lock with its process, so a dead run's is no obstacle.

It is a POSIX record lock, since a loader's forked workers would inherit an flock and outlive a killed run.
"""

import errno
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from anychip.errors import CheckpointError

LOCK = "_anychip.lock"
# A record lock does not keep out its own process.
_held: set[Path] = set()

if sys.platform == "win32":
    import msvcrt

    def _take(file: IO[str]) -> None:
        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
else:
    import fcntl

    def _take(file: IO[str]) -> None:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextmanager
def locked(folder: Path) -> Iterator[bool]:
    """Yields whether the file system has locks."""
    path = folder.resolve() / LOCK
    if path in _held:
        raise _in_use(folder, "in this process")
    with path.open("a+", encoding="utf-8") as file:
        file.seek(0)
        try:
            _take(file)
            has_locks = True
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise _in_use(folder, "elsewhere" if sys.platform == "win32" else file.read()) from None
            has_locks = False
        if not (path.exists() and os.path.samestat(path.stat(), os.fstat(file.fileno()))):
            raise _in_use(folder, "just ending")
        file.truncate()
        file.write(f"process {os.getpid()} on {socket.gethostname()}")
        file.flush()
        _held.add(path)
        try:
            yield has_locks
        finally:
            _held.remove(path)
            with suppress(OSError):
                path.unlink()


def _in_use(folder: Path, holder: str) -> CheckpointError:
    return CheckpointError(f"Another run is using {folder} ({holder}). Wait for it to end, or choose another folder.")
