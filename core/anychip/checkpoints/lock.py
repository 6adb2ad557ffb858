"""Keeps a second run out of a folder. The system ends the lock with its process, so a dead run's is no obstacle."""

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
_held: set[IO[str]] = set()

if sys.platform == "win32":
    import msvcrt

    def _take(file: IO[str]) -> None:
        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
else:
    import fcntl

    def _take(file: IO[str]) -> None:
        # Unlike a record lock, this one outlasts a backup that opens and closes the file.
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def _let_go() -> None:
        """A loader's forked workers would keep the lock after their run was killed."""
        while _held:
            _held.pop().close()

    os.register_at_fork(after_in_child=_let_go)


@contextmanager
def locked(folder: Path) -> Iterator[bool]:
    """Yields whether the file system has locks."""
    path = folder.resolve() / LOCK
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
        _held.add(file)
        try:
            yield has_locks
        finally:
            if file in _held:  # Not in a forked child.
                _held.remove(file)
                with suppress(OSError):
                    path.unlink()


def _in_use(folder: Path, holder: str) -> CheckpointError:
    return CheckpointError(f"Another run is using {folder} ({holder}). Wait for it to end, or choose another folder.")
