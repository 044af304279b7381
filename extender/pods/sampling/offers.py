"""Tells a sample from an offer of all the nodes that pass kube-scheduler's own filters."""

from cachetools import TTLCache

from extender.pods.context import Context

SMALLEST_SAMPLE = 100
REMEMBERED_FOR = 60.0
PROFILES = 100


def default_sample(nodes: int) -> int:
    return max(nodes * max(50 - nodes // 125, 5) // 100, SMALLEST_SAMPLE)


class Offers:
    def __init__(self, context: Context) -> None:
        self._nodes = context.nodes
        self._largest: TTLCache[tuple[str, int], int] = TTLCache(
            PROFILES, REMEMBERED_FOR, context.clock
        )
        """By profile and the cluster's size. A sample is never smaller than another offer."""

    @property
    def can_be_samples(self) -> bool:
        return self._nodes.count > SMALLEST_SAMPLE

    def note(self, scheduler: str, size: int) -> None:
        if self.can_be_samples and size >= SMALLEST_SAMPLE and size >= self.largest(scheduler):
            self._largest[scheduler, self._nodes.count] = size

    def may_be_sample(self, scheduler: str, size: int) -> bool:
        nodes = self._nodes.count
        if not SMALLEST_SAMPLE <= size < nodes:
            return False
        return size == default_sample(nodes) or size >= self.largest(scheduler)

    def largest(self, scheduler: str) -> int:
        """Of the profile's late offers. 0 if none can have been a sample."""
        return self._largest.get((scheduler, self._nodes.count), 0)

    def are_whole(self, scheduler: str) -> bool:
        """Whether the profile has lately offered more than any useful sample."""
        return self.largest(scheduler) > max(self._nodes.count // 2, SMALLEST_SAMPLE)
