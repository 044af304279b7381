"""How much of a pool is free, given a figure that is late and does not say what it includes.

Beside the figure runs an estimate, which moves at once when a volume is made or deleted. The lower
of the two is the room, so a volume counts once whether the figure has it yet or not. The figure
keeps the estimate honest from both sides: it lacks at most the recent volumes, and has at most the
recently deleted ones too many.
"""

import math
from collections import deque

PV_LIMIT = 10.0
"""How long a PersistentVolume may trail a figure that includes its volume."""


class _Recent:
    """Bytes by the moment at which they came, oldest first."""

    def __init__(self) -> None:
        self.total = 0
        self._parts: deque[tuple[float, int]] = deque()

    def add(self, moment: float, size: int) -> None:
        if size > 0:
            self._parts.append((moment, size))
            self.total += size

    def take(self, most: int) -> int:
        """Returns how much there was to take."""
        left = taken = min(most, self.total)
        while left:
            moment, size = self._parts.popleft()
            if size > left:
                self._parts.appendleft((moment, size - left))
            left -= min(size, left)
        self.total -= taken
        return taken

    def forget_until(self, moment: float) -> None:
        while self._parts and self._parts[0][0] <= moment:
            self.total -= self._parts.popleft()[1]


class FreeSpaceEstimate:
    def __init__(self, figure: int) -> None:
        self.figure = self._estimate = figure
        # Bytes that the figure may lack, by volume and moment. An expansion is a second entry.
        self._made: dict[str, list[tuple[float, int]]] = {}
        self._unsure = 0
        self._freed = _Recent()  # Deleted, and the figure has not risen for them.
        self._gained = _Recent()  # The figure rose, and no deletion explains it yet.
        self._fell_at = -math.inf

    @property
    def room(self) -> int:
        return max(min(self.figure, self._estimate), 0)

    @property
    def awaits_figure(self) -> bool:
        return self._estimate < self.figure

    @property
    def at_rest(self) -> bool:
        moving = self._made or self._freed.total or self._gained.total
        return not moving and self._estimate == self.figure

    def made(self, name: str, moment: float, size: int) -> None:
        self._made.setdefault(name, []).append((moment, size))
        self._unsure += size
        self._estimate -= size

    def deleted(self, name: str, moment: float, size: int) -> None:
        """Its space is free. That of a retained volume comes back only through the figure."""
        self._unsure -= sum(part for _, part in self._made.pop(name, ()))
        awaited = size - self._gained.take(size)
        self._freed.add(moment, awaited)
        self._estimate = max(self._estimate + awaited, self.figure - self._unsure)

    def published(self, moment: float, figure: int, promised: int) -> None:
        """`promised` is what may be made by now without a PersistentVolume."""
        change, before, self.figure = figure - self.figure, self._estimate, figure
        if change > 0:
            unexplained = change - self._freed.take(change)
            self._estimate = max(before + unexplained, figure - self._unsure)
            self._gained.add(moment, self._estimate - before)
        elif change < 0:
            self._fell_at = moment
            self._estimate = min(before, figure + self._freed.total + promised)

    def settle(self, now: float, lag: float) -> None:
        """A figure includes whatever is older than `lag`, whether it has changed or not."""
        for name, parts in list(self._made.items()):
            while parts and parts[0][0] <= now - lag:
                self._unsure -= parts.pop(0)[1]
            if not parts:
                del self._made[name]
        self._freed.forget_until(now - lag)
        self._gained.forget_until(now - lag)
        self._estimate = max(self._estimate, self.figure - self._unsure)
        if now >= self._fell_at + PV_LIMIT:  # Something other than our volumes took the space.
            self._estimate = min(self._estimate, self.figure + self._freed.total)
