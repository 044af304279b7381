import io
import threading

import pytest

from extender.advice.inspection import Progress
from extender.cli import progress


class Stream(io.StringIO):
    def __init__(self, terminal):
        super().__init__()
        self.isatty = lambda: terminal
        self.flushed = threading.Event()
        self.flush = self.flushed.set


@pytest.mark.parametrize(("terminal", "ending"), [(True, "…\r\x1b[K"), (False, "…\n")])
def test_a_long_wait_shows_what_is_being_done(monkeypatch, terminal, ending):
    monkeypatch.setattr("sys.stderr", stream := Stream(terminal))
    monkeypatch.setattr(progress, "ON_A_TERMINAL" if terminal else "IN_A_LOG", (0, 60))
    with progress.shown(Progress("placing pod 7 of 9")):
        assert stream.flushed.wait(60)
    assert stream.getvalue().endswith(f"placing pod 7 of 9{ending}")


def test_a_short_one_shows_nothing(monkeypatch):
    monkeypatch.setattr("sys.stderr", stream := Stream(True))
    monkeypatch.setattr(progress, "ON_A_TERMINAL", (60, 1))
    with progress.shown(Progress()):
        pass
    assert stream.getvalue() == ""
