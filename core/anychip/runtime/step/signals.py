"""Turns SIGTERM and Ctrl-C into a request to save and stop, which the ranks then agree on."""

import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NoReturn

from anychip.contracts import Collectives

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# One request may come twice within this many seconds: to the process group, and passed on by a launcher.
_ECHO = 0.2


class Interrupted(SystemExit, KeyboardInterrupt):
    """Ends a script without a traceback, and is caught by one that expects Ctrl-C."""


class Terminated(SystemExit):
    """Ends a script with the status that SIGTERM would have given it."""


class StopSignals:
    def __init__(self, world: Collectives) -> None:
        self._world = world
        self._own: int | None = None
        #: The signal that some rank got, once all know of it.
        self.agreed: int | None = None

    def received(self) -> bool:
        """Whether any rank has been asked to stop. All ranks call this together."""
        self.vote()
        return self.agreed is not None

    def vote(self, flags: Sequence[bool] = ()) -> list[bool]:
        """Agree on the signals. In the same collective, find which of `flags` any rank has set."""
        counts = self._world.sum_numbers([*flags, *(self._own == number for number in _SIGNALS)])
        received = zip(_SIGNALS, counts[len(flags) :], strict=True)
        self.agreed = max((number for number, count in received if count), default=None)
        return [bool(count) for count in counts[: len(flags)]]

    def exit(self) -> NoReturn:
        """Raise a `SystemExit` with the signal's status. All ranks call this together."""
        self._world.barrier()  # The launcher ends the others when the first one exits.
        raise Interrupted(128 + signal.SIGINT) if self.agreed == signal.SIGINT else Terminated(128 + signal.SIGTERM)

    @contextmanager
    def listening(self) -> Iterator["StopSignals"]:
        """Hold signals back. One that has not ended the block is delivered after it."""
        if threading.current_thread() is not threading.main_thread():  # Python gives signals to no other.
            yield self
            return
        listener, before = os.getpid(), {number: signal.getsignal(number) for number in _SIGNALS}

        def restore() -> None:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

        def receive(number: int, frame: object) -> None:
            if os.getpid() != listener:  # A forked child, such as a pool's worker, has no step to finish.
                restore()
                signal.raise_signal(number)
            elif self._own is None:
                self._receive(number)

        try:
            for number in _SIGNALS:
                signal.signal(number, receive)
            yield self
        finally:
            restore()
            late, self._own, self.agreed = self._own, None, None
        if late is not None:
            signal.raise_signal(late)

    def _receive(self, number: int) -> None:
        self._own = number
        time.sleep(_ECHO)
        # By the default action, a second SIGTERM ends even a rank that is waiting for the others.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with suppress(OSError):  # Not print, which may be what was interrupted.
            os.write(2, b"\nanychip: saving after this step, then stopping. Signal again to stop at once.\n")
