"""Tells someone who has waited a while what a command is doing, on standard error."""

import contextlib
import sys
import threading
from collections.abc import Iterator

from extender.advice.inspection import Progress

# Seconds before the first word, and between two.
ON_A_TERMINAL = 2.0, 0.25
IN_A_LOG = 5.0, 5.0
_ERASE_LINE = "\r\x1b[K"


@contextlib.contextmanager
def shown(progress: Progress) -> Iterator[None]:
    """From a thread, since the work keeps the event loop busy."""
    done, terminal = threading.Event(), sys.stderr.isatty()

    def show() -> None:
        pause, interval = ON_A_TERMINAL if terminal else IN_A_LOG
        while not done.wait(pause):
            pause, line = interval, f"{progress.text}…"
            sys.stderr.write(_ERASE_LINE + line if terminal else f"{line}\n")
            sys.stderr.flush()
        if terminal and pause == interval:
            sys.stderr.write(_ERASE_LINE)
            sys.stderr.flush()

    thread = threading.Thread(target=show)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
