"""How long a claim may go on holding room while no node is chosen for it.

The time adds up over its pod's attempts. Once it is spent, the claim rests, so that others get the
room, and after each rest it gets a short trial.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from extender.engine.signals import Topic
from extender.pods.claims import Claim
from extender.pods.context import Context

# Shares of holdTimeout.
LEAST_HOLD = 1 / 8
"""No pod passes with less left, or the write that follows could outlast the hold."""
TRIAL = 1 / 4
FORGOTTEN_AFTER = 3
ATTEMPTS_BEFORE_ONE_NODE = 2


def rest_over(name: str) -> Topic:
    return ("rest", name)


@dataclass(slots=True)
class _Limit:
    claim: Claim
    left: float
    last_used: float
    held_until: float | None = None
    """While the claim holds room: the moment at which nothing is left."""
    attempts: int = 0
    rests_until: float = -math.inf
    lapsed: bool = False
    orphaned: bool = False
    prepared: bool = False


class HoldLimits:
    def __init__(self, context: Context) -> None:
        self._clock = context.clock
        self._signals = context.signals
        self._timeout = context.options.hold_timeout
        self._by_volume: dict[str, _Limit] = {}

    def must_rest(self, name: str) -> bool:
        if not (limit := self._by_volume.get(name)):
            return False
        spent = limit.attempts > 1 and self._is_spent(limit)
        return spent or self._clock() < limit.rests_until

    def is_suspect(self, name: str, *, errored: bool) -> bool:
        """Whether its next hold is likely to come to nothing too."""
        limit = self._by_volume.get(name)
        if not limit or limit.attempts < ATTEMPTS_BEFORE_ONE_NODE:
            return False
        return errored or limit.lapsed

    def grant(self, claim: Claim, *, preparing: bool = False) -> float:
        """It is about to hold room. Returns the moment at which that must end."""
        now, name = self._clock(), claim.future_volume
        limit = self._by_volume.setdefault(name, _Limit(claim, self._timeout, now))
        self.pause(name)
        limit.attempts += preparing or not limit.prepared  # Its pod's return is the same attempt.
        limit.orphaned, limit.prepared = False, preparing
        limit.held_until = now + limit.left
        return limit.held_until

    def extend(self, name: str) -> float | None:
        """Its pod is gone. Returns the hold's new end, unless the claim has held room before."""
        limit = self._by_volume.get(name)
        if not limit or limit.held_until is None:
            return None
        limit.orphaned = True
        if limit.attempts > 1:
            return None
        limit.held_until = self._clock() + self._timeout
        return limit.held_until

    def pause(self, name: str) -> None:
        """Its hold has ended without a node."""
        limit = self._by_volume.get(name)
        if not limit or limit.held_until is None:
            return
        now = limit.last_used = self._clock()
        spent = self._is_spent(limit)
        limit.left = self._timeout * TRIAL if spent else limit.held_until - now
        limit.held_until = None
        limit.lapsed |= spent and not limit.orphaned
        if spent and limit.attempts > 1:
            limit.rests_until = now + self._timeout

    def forget(self, name: str) -> None:
        """It has made progress, or is gone."""
        if self._by_volume.pop(name, None):
            self._signals.emit(rest_over(name))

    def lapsed(self) -> Iterator[Claim]:
        return (each.claim for each in self._by_volume.values() if each.lapsed)

    def tick(self) -> None:
        now = self._clock()
        for name, limit in list(self._by_volume.items()):
            if -math.inf < limit.rests_until <= now:
                limit.rests_until = -math.inf
                self._signals.emit(rest_over(name))
            last_used = max(limit.last_used, limit.held_until or 0)
            if now >= last_used + FORGOTTEN_AFTER * self._timeout:
                self.forget(name)

    def _is_spent(self, limit: _Limit) -> bool:
        until = limit.held_until
        return until is not None and until - self._clock() < self._timeout * LEAST_HOLD
