"""Tells whoever waits that something has changed."""

import asyncio
import contextlib
import math
from collections.abc import Callable, Set

Topic = tuple[str, str]
"""What changed: a kind of thing, and its name."""

Clock = Callable[[], float]
"""Monotonic seconds."""


async def pause_until(event: asyncio.Event, timeout: float) -> None:
    """Always yields to other tasks, even for no time at all. The time may be infinite."""
    await asyncio.sleep(0)
    with contextlib.suppress(TimeoutError):
        if timeout > 0:
            async with asyncio.timeout(None if math.isinf(timeout) else timeout):
                await event.wait()


class Signals:
    """A signal can precede the rest of its change, so listeners only note it and look later."""

    def __init__(self) -> None:
        self._listeners: list[Callable[[Topic], None]] = []

    def subscribe(self, listener: Callable[[Topic], None]) -> None:
        self._listeners.append(listener)

    def emit(self, topic: Topic) -> None:
        for listener in self._listeners:
            listener(topic)

    async def wait(self, topics: Set[Topic], timeout: float) -> bool:
        """Whether one of the topics changed within the time."""
        changed = asyncio.Event()

        def listener(topic: Topic) -> None:
            if topic in topics:
                changed.set()

        self.subscribe(listener)
        try:
            await pause_until(changed, timeout)
        finally:
            self._listeners.remove(listener)
        return changed.is_set()
