"""When a request to the API server is sent again: by client-go's rules, within its deadline."""

import asyncio
import contextlib
import errno
import math
import re
from collections.abc import Iterator
from contextvars import ContextVar
from http import HTTPStatus

import aiohttp

MAX_RETRIES = 10
PAUSE_AFTER_DISCONNECTION = 1
TIME_TO_ANSWER = 0.5
"""No retry starts with less time left: a write that is cut off has an unknown outcome."""

_caller_s_deadline = ContextVar("deadline", default=math.inf)


@contextlib.contextmanager
def retries_within(seconds: float) -> Iterator[None]:
    """Gives the retries of several requests one deadline, for a caller that has one itself.

    A task that is created within the block inherits the deadline.
    """
    deadline = min(_now() + seconds, _caller_s_deadline.get())
    token = _caller_s_deadline.set(deadline)
    try:
        yield
    finally:
        _caller_s_deadline.reset(token)


class Retries:
    """The attempts and the time that one request has left.

    Retries never extend its time limit, on which leader election relies to fence off late writes.
    """

    def __init__(self, method: str, timeout: float) -> None:
        self.method = method
        self._deadline = _now() + timeout
        self._left = MAX_RETRIES

    def time_left(self) -> float:
        return max(self._deadline - _now(), 0.001)  # For aiohttp, zero is no limit.

    async def wait(self, pause: float) -> bool:
        """Sleeps until the next attempt, or returns False at once if there can be none."""
        deadline = min(self._deadline, _caller_s_deadline.get())
        if not self._left or _now() + pause + TIME_TO_ANSWER > deadline:
            return False
        self._left -= 1
        await asyncio.sleep(pause)
        return True


def pause_asked_by(response: aiohttp.ClientResponse) -> int | None:
    """The `Retry-After` seconds of a 429 or a 5xx. No other reply is retried."""
    seconds = response.headers.get("Retry-After", "")
    busy = response.status == HTTPStatus.TOO_MANY_REQUESTS or response.status >= 500
    return int(seconds) if busy and re.fullmatch(r"[0-9]{1,9}", seconds) else None


def pause_after_disconnection(method: str, error: Exception) -> int | None:
    """Only a read is sent again when the server hangs up: a write may have been applied."""
    reset = isinstance(error, OSError) and error.errno == errno.ECONNRESET
    hung_up = reset or isinstance(error, aiohttp.ServerDisconnectedError)
    return PAUSE_AFTER_DISCONNECTION if hung_up and method == "GET" else None


def _now() -> float:
    return asyncio.get_running_loop().time()
