"""How much of a pool is free, given a figure that is late and does not say what it includes.

The answer is a range. Its lower end, `room`, is the figure less the volumes that it may not show
yet, and is safe to hand out. Its upper end, `at_best`, is what may be free if every doubt turns out
well. A claim that fits only between the two has to wait, and is not refused for good.

A deleted volume adds to `room` only through the figure, as its space can outlast its
PersistentVolume. Neither end deducts the claims that have no PersistentVolume: the ledger does.
"""

import math
from collections import deque
from collections.abc import Iterator, Mapping

PV_LIMIT = 10.0
"""How long a PersistentVolume may trail a fall of the figure, and still surely be its cause."""
TELLING_SIZE = 2**30
"""A figure does not fall by just the size of a volume this large by chance."""

Reserved = Mapping[str, int]
"""Bytes by volume, for the claims that have their node and no PersistentVolume."""


class _Recent:
    """Bytes by the moment at which they came, oldest first."""

    def __init__(self) -> None:
        self.total = 0
        self.parts: deque[tuple[float, int]] = deque()

    def add(self, moment: float, size: int) -> None:
        if size > 0:
            at = len(self.parts)
            while at and self.parts[at - 1][0] > moment:
                at -= 1
            self.parts.insert(at, (moment, size))
            self.total += size

    def take(self, most: int) -> int:
        """Removes the oldest bytes, and returns how many there were to take."""
        left = taken = max(min(most, self.total), 0)
        while left:
            moment, size = self.parts.popleft()
            if size > left:
                self.parts.appendleft((moment, size - left))
            left -= min(size, left)
        self.total -= taken
        return taken

    def since(self, moment: float) -> int:
        return sum(size for at, size in self.parts if at > moment)

    def forget_until(self, moment: float) -> None:
        while self.parts and self.parts[0][0] <= moment:
            self.total -= self.parts.popleft()[1]


class FreeSpaceEstimate:
    """For one object's figures, which are taken to be written in the order of their measurement."""

    def __init__(self, moment: float, figure: int, reserved: Reserved) -> None:
        self.figure = figure
        self.at_best = figure + sum(reserved.values())
        self._made = _Recent()  # Every volume and expansion that is younger than the lag.
        self._awaited = _Recent()  # Of those: we saw it made, and the figure has not fallen for it.
        self._unknown = _Recent()  # Of those: it may have been in the figure before we saw it.
        self._deleted = _Recent()
        self._freed = _Recent()  # Of those: the figure has not risen for it.
        self._gained = _Recent()  # The figure rose, and no deletion explains it yet.
        self._suspect = _Recent()  # Of that: it may be an old figure, written again.
        # What the figure may show already of these reserved volumes, and since when.
        self._early, self._early_for = sum(reserved.values()), set(reserved)
        self._early_at = self._written_at = -math.inf
        # By reserved volume: since when a figure may have shown it. None once that is too long ago.
        self._maybe_shown: dict[str, float | None] = dict.fromkeys(reserved, moment)

    @property
    def room(self) -> int:
        unshown = self._awaited.total + self._unknown.total + self._suspect.total
        return max(self.figure - min(unshown, self._made.total), 0)

    @property
    def likely(self) -> int:
        """The best guess, for showing a pool's size."""
        unshown = self._awaited.total - self._freed.total + self._unknown.since(self._written_at)
        return max(self.figure - max(unshown, 0), self.room)

    @property
    def awaits_figure(self) -> bool:
        return self.room < self.figure

    @property
    def at_rest(self) -> bool:
        moving = self._made.total or self._deleted.total or self._gained.total or self._early
        return not moving and self.at_best == self.figure

    @property
    def depends_on_reservations(self) -> bool:
        """If not, `settle` needs none."""
        return bool(self._early or self._maybe_shown)

    def has_ignored_a_volume(self, made_before: float) -> bool:
        """Whether the figure has yet to fall for a large volume of that age, as on a thin pool."""
        return self._awaited.total - self._awaited.since(made_before) >= TELLING_SIZE

    def would_show_a_volume(self, figure: int, reserved: Reserved) -> bool:
        """Whether this next figure is lower by just a new volume's size, as on a thick pool."""
        sizes = [self._awaited.total, *(size for _, size in self._made.parts), *reserved.values()]
        # A driver may add a little for metadata.
        return any(TELLING_SIZE <= size <= self.figure - figure <= size * 1.01 for size in sizes)

    def unshown(self) -> Iterator[int]:
        """The sizes of the volumes that `room` deducts, taken to be the newest."""
        left = self.figure - self.room
        for _, size in reversed(self._made.parts):
            if left > 0:
                yield min(size, left)
            left -= size

    def found(self, moment: float, size: int) -> None:
        """A volume that was made before we first read this figure."""
        self._made.add(moment, size)
        self._unknown.add(moment, size)

    def made(self, name: str, moment: float, size: int) -> None:
        """A PersistentVolume has appeared, or has grown by that size."""
        shown = min(size, self._early) if name in self._early_for else 0
        self._early -= shown
        self._made.add(moment, size)
        self._awaited.add(moment, size - shown)
        if moment >= self._early_at + PV_LIMIT:  # Something else may have taken that space.
            self._unknown.add(moment, shown)
        self.at_best = max(self.at_best - size, self.room)

    def deleted(self, moment: float, size: int, *, retained: bool) -> None:
        """A PersistentVolume is gone. A retained one's space is not expected back, but may come."""
        self._deleted.add(moment, size)
        self._suspect.take(size)
        to_come = size - self._gained.take(size)
        self._freed.add(moment, to_come)
        self.at_best = max(self.at_best + (0 if retained else to_come), self.room)

    def published(self, moment: float, figure: int, reserved: Reserved) -> None:
        change, self.figure = figure - self.figure, figure
        if change > 0:
            unexplained = change - self._freed.take(change)
            self._gained.add(moment, unexplained)
            self._suspect.add(moment, unexplained if unexplained <= self._made.total else 0)
        elif change < 0:
            self._fell(moment, -change, reserved)
        if change:  # It may now show every volume, even those that are only reserved.
            for name, size in reserved.items():
                if name not in self._maybe_shown or size <= -change:
                    self._maybe_shown[name] = moment
            self.at_best = figure + self._freed.total + sum(reserved.values())
        self._bound(reserved)

    def written(self, moment: float, age: float) -> None:
        """The figure was written then, and measured at most `age` before."""
        self._written_at = moment + 1  # Timestamps are in whole seconds.
        # A fall that was credited to a reserved volume may have been an older volume's.
        unshown = self._made.since(moment - age - 1) + self._early
        # Only a deletion can hide the fall for a volume that we saw made.
        unshown = max(unshown, self._awaited.total - self._deleted.total)
        excess = self._awaited.total + self._unknown.total - unshown
        self._awaited.take(excess - self._unknown.take(excess))

    def settle(self, now: float, lag: float, reserved: Reserved) -> None:
        """A figure shows whatever is older than `lag`, whether it has changed or not."""
        # A PersistentVolume does not trail the figure by that long, so these have not been made.
        for name, since in self._maybe_shown.items():
            if since is not None and since <= now - lag:
                self._maybe_shown[name] = None
        taking = self._made, self._awaited, self._unknown
        for each in (*taking, self._deleted, self._freed, self._gained, self._suspect):
            each.forget_until(now - lag)
        self._bound(reserved)

    def _fell(self, moment: float, fall: int, reserved: Reserved) -> None:
        # `_unknown` comes last. Were it first, each new volume would take over the doubt of an
        # older one, and a busy pool would never be rid of it.
        fall -= self._gained.take(self._suspect.take(fall))
        fall -= self._awaited.take(fall)
        if fall and reserved:
            # Bytes that were in doubt before this fall stay so.
            stale = self._early and moment >= self._early_at + PV_LIMIT
            self._early_at = self._early_at if stale else moment
            early = min(fall, max(sum(reserved.values()) - self._early, 0))
            self._early, self._early_for, fall = self._early + early, set(reserved), fall - early
        self._unknown.take(fall)

    def _bound(self, reserved: Reserved) -> None:
        self._early = min(self._early, sum(reserved.get(name, 0) for name in self._early_for))
        self._maybe_shown = {k: since for k, since in self._maybe_shown.items() if k in reserved}
        shown = (reserved[name] for name, since in self._maybe_shown.items() if since is not None)
        most = self.figure + self._freed.total + sum(shown)
        self.at_best = max(min(self.at_best, most), self.room)
