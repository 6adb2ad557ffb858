"""Keeps a run alive when the reader of its output has gone, as `tee` has after Ctrl-C."""

import os
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TextIO


@cache
def tolerate_closed_output() -> None:
    """From now on, drop what is printed to a broken pipe. The pipe may break before a launcher passes the signal on."""
    for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
        # On the streams themselves, since progress bars and loggers already hold those.
        vars(stream).update(write=_tolerant(stream, stream.write), flush=_tolerant(stream, stream.flush))


def _tolerant(stream: TextIO, method: Callable[..., object]) -> Callable[..., object]:
    def call(*values: object) -> object:
        try:
            return method(*values)
        except BrokenPipeError:
            with Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())
            return method(*values)

    return call
