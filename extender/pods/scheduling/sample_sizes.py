"""Tells a sample from an offer of all the nodes that pass kube-scheduler's own filters.

kube-scheduler stops looking once it has found so many nodes, and never at fewer than 100. That
number depends only on the profile and the cluster's size, so a smaller offer is complete.
"""

from cachetools import TTLCache

from extender.pods.framework.context import Context

SMALLEST_SAMPLE = 100
REMEMBERED_FOR = 60.0
PROFILES = 100


class SampleSizes:
    def __init__(self, context: Context) -> None:
        self._nodes = context.nodes
        self._largest: TTLCache[tuple[str, int], int] = TTLCache(
            PROFILES, REMEMBERED_FOR, context.clock
        )
        """By profile and the cluster's size: the largest of the recent offers."""

    def note_offer(self, scheduler: str, size: int) -> bool:
        """Returns whether it may be a sample."""
        nodes = self._nodes.count
        if size < SMALLEST_SAMPLE or size < self._largest.get((scheduler, nodes), 0):
            return False
        self._largest[scheduler, nodes] = size
        return size < nodes

    def expected_share(self, scheduler: str) -> float:
        """Of the cluster's nodes: how many kube-scheduler is likely to offer for the next pod."""
        nodes = max(self._nodes.count, 1)
        return min(self._largest.get((scheduler, nodes), SMALLEST_SAMPLE) / nodes, 1)
