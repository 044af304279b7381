"""One kept place: whose it is, and how much of its node it takes."""

import math
from collections import Counter
from dataclasses import dataclass, field

from extender.pods.cluster.pod import Pod
from extender.pods.framework.kept_room import KeptRoom


@dataclass(slots=True, eq=False)
class Place:
    """It has a `previous` pod, a `waiting` pod or both.

    A waiting pod that could start now keeps all that it asks for, since it is about to use it.
    Otherwise the place is no larger than what has been freed, so asking for much blocks nobody.
    """

    node: str
    claim: str
    """The key of a claim whose volume is on the node. The successor is the next pod to use it."""
    serial: int
    previous: Pod | None
    """The pod that ran here, if its stop opened the place."""
    waiting: Pod | None
    freed: Counter[str] = field(default_factory=Counter)
    """The requests of the pods that have left the node since it opened, `previous` included."""
    can_start: bool = False
    expected: bool = False
    """The controller of `previous` has been asked, and will make a successor."""
    reviewed_at: float = -math.inf

    @property
    def owner(self) -> Pod:
        pod = self.waiting or self.previous
        assert pod
        return pod

    @property
    def room(self) -> KeptRoom:
        asked, is_a_guess = self.owner.spec.requests, not (self.waiting or self.expected)
        if self.can_start:
            return KeptRoom(self.node, asked, self.waiting, is_a_guess)
        freed = {name: min(amount, self.freed[name]) for name, amount in asked.items()}
        return KeptRoom(self.node, freed, self.previous, is_a_guess)

    @property
    def rank(self) -> tuple[int, bool, int]:
        """Of two places that do not both fit, the lower wins.

        Among equal priorities that is a pod which asks only for what it had, and then the older.
        """
        had = self.previous.spec.requests if self.previous else {}
        grows = any(asked > had.get(name, 0) for name, asked in self.owner.spec.requests.items())
        return -self.owner.priority, grows, self.serial
