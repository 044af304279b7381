"""How long a claim may keep a tentative reservation while no node is chosen for it.

A tentative reservation takes room on many nodes, so its time adds up over the pod's attempts. Once
that is spent the claim backs off, so that others get the room, and then it gets a short trial.
"""

import math
from dataclasses import dataclass

# Shares of holdTimeout.
LEAST_LEFT = 1 / 8
"""No pod passes with less left, or kube-scheduler's write could outlast the reservation."""
TRIAL = 1 / 4
FORGOTTEN_AFTER = 3

ATTEMPTS_BEFORE_ONE_NODE = 2


@dataclass(slots=True)
class Allowance:
    timeout: float
    left: float
    last_used: float
    runs_out: float | None = None
    """While room is reserved: the moment at which no time is left."""
    attempts: int = 0
    backoff_ends: float = -math.inf
    exhausted: bool = False
    """The time has run out once, while the pod still waited."""
    pod_deleted: bool = False
    prepared: bool = False
    """The last attempt only wrote to the claim, so the pod's return belongs to it."""

    def in_backoff(self, now: float) -> bool:
        return now < self.backoff_ends or (self.attempts > 1 and self._is_spent(now))

    def is_likely_to_fail(self, *, errored: bool) -> bool:
        return self.attempts >= ATTEMPTS_BEFORE_ONE_NODE and (errored or self.exhausted)

    def begin(self, now: float, *, preparing: bool) -> float:
        """Room is about to be reserved. Returns the moment at which that must end."""
        self.pause(now)
        self.attempts += preparing or not self.prepared
        self.pod_deleted, self.prepared = False, preparing
        self.runs_out = now + self.left
        return self.runs_out

    def outlive_pod(self, now: float) -> float | None:
        """The pod is deleted. Returns the reservation's new end, if this was a first attempt."""
        if self.runs_out is None:
            return None
        self.pod_deleted = True
        if self.attempts > 1:
            return None
        self.runs_out = now + self.timeout
        return self.runs_out

    def pause(self, now: float) -> None:
        """The reservation has ended without a node."""
        if self.runs_out is None:
            return
        spent = self._is_spent(now)
        self.left = self.timeout * TRIAL if spent else self.runs_out - now
        self.runs_out, self.last_used = None, now
        self.exhausted |= spent and not self.pod_deleted
        if spent and self.attempts > 1:
            self.backoff_ends = now + self.timeout

    @property
    def forgotten_at(self) -> float:
        return max(self.last_used, self.runs_out or 0) + FORGOTTEN_AFTER * self.timeout

    def _is_spent(self, now: float) -> bool:
        return self.runs_out is not None and self.runs_out - now < self.timeout * LEAST_LEFT
