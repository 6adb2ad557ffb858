"""How a command that does long work warns, and how it ends on SIGTERM."""

import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from anychip.cli.launch import is_first_to_say


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Print each warning once, and without the place in our source, which means nothing on the command line."""
    said: set[str] = set()

    def show(message: object, *_: object, **__: object) -> None:
        if (text := str(message)) not in said and is_first_to_say(text):
            print(f"warning: {text}", file=sys.stderr)
        said.add(text)

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield


@contextmanager
def ending_in_order() -> Iterator[None]:
    """Turn SIGTERM into an exit, so that temporary files go, and a run's record says that it was interrupted."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
