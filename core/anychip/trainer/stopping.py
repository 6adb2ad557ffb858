"""Turns SIGTERM and Ctrl-C into a request to save and stop, which the processes then agree on."""

import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# One request may come twice within this many seconds: to the process group, and passed on by a launcher.
_ECHO = 0.2


class Interrupted(SystemExit, KeyboardInterrupt):
    """Ends a script without a traceback, and is caught by one that expects Ctrl-C."""


class Terminated(SystemExit):
    """Ends a script with the status that SIGTERM would have given it."""


class EvaluationCutShortError(Exception):
    """A long evaluation gives way to the checkpoint, and is run again on resuming."""


class Stop:
    def __init__(self) -> None:
        self._received: int | None = None
        #: The signal that some process got, once all know of it.
        self.agreed: int | None = None
        self.may_cut_evaluation = False

    @contextmanager
    def cutting_evaluation(self) -> Iterator[None]:
        """For the loop's own evaluations. One that a callback starts could not be started again."""
        self.may_cut_evaluation = True
        try:
            yield
        finally:
            self.may_cut_evaluation = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():  # Python gives signals to no other.
            yield
            return
        listener, before = os.getpid(), {number: signal.getsignal(number) for number in _SIGNALS}

        def restore() -> None:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

        def receive(number: int, frame: Any) -> None:
            if os.getpid() != listener:  # A forked child, such as a pool's worker, has no step to finish.
                restore()
                signal.raise_signal(number)
            elif self._received is None:
                self._receive(number)

        try:
            for number in _SIGNALS:
                signal.signal(number, receive)
            yield
        finally:
            restore()
            late, self._received, self.agreed = self._received, None, None
        if late is not None:
            signal.raise_signal(late)

    def _receive(self, number: int) -> None:
        self._received = number
        time.sleep(_ECHO)
        # By the default action, a second SIGTERM ends even a process that is waiting for the others.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with suppress(OSError):  # Not print, which may be what was interrupted.
            os.write(2, b"\nanychip: saving after this step, then stopping. Signal again to stop at once.\n")

    def votes(self) -> list[bool]:
        return [self._received == number for number in _SIGNALS]

    def count(self, votes: Sequence[float]) -> None:
        """`votes` are those of all processes, added up."""
        self.agreed = max((number for number, count in zip(_SIGNALS, votes, strict=True) if count), default=None)

    def ending(self) -> SystemExit:
        return Interrupted(128 + signal.SIGINT) if self.agreed == signal.SIGINT else Terminated(128 + signal.SIGTERM)
