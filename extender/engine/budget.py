"""One budget for all the time that verbs spend waiting.

kube-scheduler runs one cycle at a time, so a second in a verb is a second for every pod.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass

from extender.engine.signals import Clock, Signals, Topic

BURST_SECONDS = 1.0
"""Seconds of waiting that an idle budget holds."""
SHARE = 0.1
"""Seconds that the budget regains in each second."""
FREE_WAIT = 0.05
"""So much of one call's waiting can be free: a refusal and its retry would cost more."""
REFUSAL_COST = 0.01
"""What a refusal alone costs. A call that can as well run beside other pods gets only this free."""


@dataclass(frozen=True, slots=True)
class Awaited:
    """Something that would let a decision be made. Its times are moments on the clock."""

    topic: Topic
    until: float
    """It is not worth waiting for after this."""
    free_until: float = -math.inf
    expected: float = -math.inf
    """When it should come, if that is known."""


class WaitBudget:
    def __init__(self, clock: Clock, burst: float = BURST_SECONDS) -> None:
        self.clock = clock
        self.burst = burst
        self.spent = 0.0
        self._level = burst
        self._filled_at = clock()

    def left(self) -> float:
        now = self.clock()
        self._level = min(self._level + (now - self._filled_at) * SHARE, self.burst)
        self._filled_at = now
        return max(self._level, 0)

    def spend(self, seconds: float) -> None:
        """Calls that wait at the same time, or overrun, leave a debt."""
        self.left()
        self._level = max(self._level - seconds, -self.burst)
        self.spent += seconds


class CallWaits:
    """One call's waiting."""

    def __init__(self, budget: WaitBudget, signals: Signals) -> None:
        self._budget = budget
        self._signals = signals
        self._free = FREE_WAIT
        self._ends = budget.clock() + budget.burst + FREE_WAIT

    async def wait(self, awaited: Collection[Awaited]) -> bool:
        """Until one of them comes or its time is up. False if none was worth the wait."""
        if not awaited:
            return False
        now = self._budget.clock()
        free = min(max(max(each.free_until for each in awaited) - now, 0), self._free)
        # What trickles back is saved up, since a moment's wait would decide nothing.
        paid = left if (left := self._budget.left()) >= FREE_WAIT else 0
        reach = min(now + free + paid, self._ends)
        worth = [each for each in awaited if each.until > now and each.expected <= reach]
        if not worth or reach <= now:
            return False
        timeout = min(max(each.until for each in worth), reach) - now
        came = await self._signals.wait({each.topic for each in worth}, timeout)
        waited = self._budget.clock() - now
        self._free -= min(waited, free)
        self._budget.spend(max(waited - free, 0))
        if not came:
            self._ends = now
        return True
