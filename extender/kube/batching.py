"""Reads a watch in batches while nobody needs its news at once.

Waking for an event costs about as much as reading it, since the processor's caches are cold by
then. So the events are left in the kernel, which does not wake us for them.
"""

import asyncio
import math
import socket
from collections.abc import Callable

LONGEST_DELAY = 0.05
"""Seconds. A gap of this length between two calls also ends their run."""
SHORTEST_RUN = 20
LARGEST_BATCH = 2**16
"""Bytes. So many wake us without the delay."""


class Batching:
    """On during a run of calls that all did without the watch's news."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._run = 0
        self._run_ends = -math.inf
        self._held: tuple[asyncio.Transport, asyncio.TimerHandle] | None = None

    @property
    def is_on(self) -> bool:
        return self._run >= SHORTEST_RUN and self._clock() < self._run_ends

    def did_without(self) -> None:
        now = self._clock()
        self._run = self._run + 1 if now < self._run_ends else 1
        self._run_ends = now + LONGEST_DELAY

    def end(self) -> None:
        """What has gathered is read now."""
        self._run = 0
        self.release()

    def after_read(self, transport: asyncio.Transport) -> None:
        """Only a read begins a delay, so no event sits through two."""
        if not self._held and self.is_on:
            _wake_for(LARGEST_BATCH, transport)
            timer = asyncio.get_running_loop().call_later(LONGEST_DELAY, self.release)
            self._held = transport, timer

    def release(self) -> None:
        if self._held:
            (transport, timer), self._held = self._held, None
            timer.cancel()
            _wake_for(1, transport)


def _wake_for(size: int, transport: asyncio.Transport) -> None:
    if not transport.is_closing():
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, size)
