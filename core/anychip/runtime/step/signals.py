"""Turns SIGTERM and Ctrl-C into a request to save and stop, which the ranks then agree on."""

import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NoReturn

from anychip.closed_pipes import tolerate_closed_output
from anychip.contracts import Collectives

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# One request may come twice within this many seconds: to the process group, and passed on by a launcher.
_ECHO = 0.2


class Interrupted(SystemExit, KeyboardInterrupt):
    """Ends a script without a traceback, and is caught by one that expects Ctrl-C."""


class Terminated(SystemExit):
    """Ends a script with the status that SIGTERM would have given it."""


class _Handler:
    """The process's handler, from the start of the first block that listens to the end of the last."""

    def __init__(self) -> None:
        self.listeners: list[StopSignals] = []
        self.held: int | None = None

    def install(self) -> None:
        tolerate_closed_output()
        self._process = os.getpid()
        self._before = {number: signal.signal(number, self._receive) for number in _SIGNALS}

    def restore(self) -> int | None:
        """Put the earlier handlers back, and return the signal that was held."""
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        held, self.held = self.held, None
        return held

    def _receive(self, number: int, frame: object) -> None:
        if os.getpid() != self._process:  # A forked child, such as a pool's worker, has no step to finish.
            self.restore()
            signal.raise_signal(number)
        elif self.held is None:
            self.held = number
            time.sleep(_ECHO)
            # By the default action, a second SIGTERM ends even a rank that is waiting for the others.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            with suppress(OSError):  # Not print, which may be what was interrupted.
                os.write(2, b"\nanychip: saving after this step, then stopping. Signal again to stop at once.\n")


_handler = _Handler()


class StopSignals:
    def __init__(self, world: Collectives) -> None:
        self._world = world
        #: The signal that some rank got, once all know of it.
        self.agreed: int | None = None

    def received(self) -> bool:
        """Whether any rank has been asked to stop. All ranks call this together."""
        self.vote()
        return self.agreed is not None

    def vote(self, flags: Sequence[bool] = ()) -> list[bool]:
        """Agree on the signals. In the same collective, find which of `flags` any rank has set."""
        counts = self._world.sum_numbers([*flags, *(_handler.held == number for number in _SIGNALS)])
        received = zip(_SIGNALS, counts[len(flags) :], strict=True)
        self.agreed = max((number for number, count in received if count), default=None)
        return [bool(count) for count in counts[: len(flags)]]

    def exit(self) -> NoReturn:
        """Raise a `SystemExit` with the signal's status. All ranks call this together."""
        self._world.barrier()  # The launcher ends the others when the first one exits.
        raise Interrupted(128 + signal.SIGINT) if self.agreed == signal.SIGINT else Terminated(128 + signal.SIGTERM)

    @contextmanager
    def listening(self) -> Iterator["StopSignals"]:
        """Hold signals back. One that has not ended the block is delivered after it, and after any that overlaps it."""
        if threading.current_thread() is not threading.main_thread():  # Python gives signals to no other.
            yield self
            return
        if not _handler.listeners:
            _handler.install()
        _handler.listeners.append(self)
        try:
            yield self
        finally:
            _handler.listeners.remove(self)
            late, self.agreed = None if _handler.listeners else _handler.restore(), None
        if late is not None:
            signal.raise_signal(late)


def is_only_listener(signals: StopSignals) -> bool:
    """Whether a held signal would be delivered as soon as `signals` stops listening."""
    return _handler.listeners == [signals]
