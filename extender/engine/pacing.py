"""How often, and how soon again."""

from dataclasses import dataclass

from extender.engine.signals import Clock

# Past this many doublings every delay is at its maximum, and more would overflow a float.
MAX_DOUBLINGS = 64


@dataclass(frozen=True, slots=True)
class Backoff:
    first: float
    last: float
    tries: int | None = None

    def delay(self, earlier_tries: int) -> float:
        return min(self.first * 2.0 ** min(earlier_tries, MAX_DOUBLINGS), self.last)

    def exhausted(self, tries: int) -> bool:
        return self.tries is not None and tries >= self.tries


class TokenBucket:
    def __init__(self, rate: float, burst: int, clock: Clock) -> None:
        self._interval = 1 / rate
        self._allowance = (burst - 1) / rate
        self._clock = clock
        self._full_at = clock()

    def delay(self) -> float:
        """Seconds until there is a token."""
        return max(self._full_at - self._allowance - self._clock(), 0)

    def take(self) -> None:
        self._full_at = max(self._full_at, self._clock()) + self._interval

    def pause(self, seconds: float) -> None:
        """Give no token for that long, and no burst straight after."""
        if seconds:
            self._full_at = max(self._full_at, self._clock() + seconds + self._allowance)
