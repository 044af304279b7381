"""Which nodes we pick when a pod's claims need them before kube-scheduler has chosen.

It still chooses among those that we pick, but cannot add to them, so its preferences count here.
"""

import itertools

import numpy as np

from extender.engine.nodes import Column, Mask, Values, best_of
from extender.engine.plugins import FeasibleNodes
from extender.pods.cluster.pod import Pod
from extender.pods.cluster.pod_counts import per_domain
from extender.pods.cluster.scores import MARGIN, POINTS_PER_GRADE
from extender.pods.volumes.claim_patches import ReplicaPlacement
from extender.pods.volumes.demand import Demand
from extender.pods.volumes.node_preferences import NodePreferences
from extender.pods.volumes.storage import Storage


class Chooser:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._index = storage.index
        self._turns = itertools.count(1)
        self._last_chosen = Column(storage.index, np.int64, keeps_nodes=False)

    def node(
        self,
        pod: Pod,
        among: Mask,
        placement: ReplicaPlacement | None,
        preferences: NodePreferences,
        feasible: FeasibleNodes,
    ) -> str:
        points = feasible.scores * POINTS_PER_GRADE + preferences.load
        merits = (
            self._index.only([pod.nominated_node]),
            -preferences.rival_replicas,
            _can_fail_over(placement, preferences),
            preferences.preferred,
            -preferences.arriving_siblings,
            # The load leaves out pods whose nodes are open, so near equals take turns.
            np.minimum(points, points[among].max() - MARGIN),
            -self._last_chosen.values,
            points,
        )
        at = best_of(among, merits)
        self._last_chosen.values[at] = next(self._turns)
        return self._index.names[at]

    def with_peers(
        self,
        node: str,
        placement: ReplicaPlacement,
        demand: Demand,
        preferences: NodePreferences,
        feasible: FeasibleNodes,
        room: Values,
    ) -> list[str]:
        """A peer is where the pod goes if its node fails, so it should be able to run there."""
        index, chosen = self._index, list(dict.fromkeys((node, *placement.fixed)))
        has_data = np.zeros(len(index), np.int64)
        for each in demand.existing:
            if placed := self._storage.placed_volume(each.name):
                has_data += index.only(placed.nodes)
        while len(chosen) < placement.count:
            taken = index.only(chosen)
            new_zone = ~np.isin(preferences.zones, preferences.zones[taken])
            merits = (
                has_data,
                preferences.admitted,
                feasible.allowed,
                *(domains == domains[index.find(node)] for domains in preferences.own_domains),
                preferences.feasible,
                -preferences.rival_replicas,
                new_zone,
                feasible.offered,
                preferences.preferred,
                -preferences.arriving_siblings,
                room,
            )
            chosen.append(index.names[best_of(placement.open & ~taken, merits)])
        return sorted(chosen)


def _can_fail_over(placement: ReplicaPlacement | None, preferences: NodePreferences) -> Values:
    """By how many of the pod's rules the node's own domain has nodes for all of its replicas."""
    rules = np.zeros(len(preferences.admitted), np.int64)
    if placement:
        candidates = (placement.open & preferences.admitted).astype(np.int64)
        for domains in preferences.own_domains:
            rules += per_domain(candidates, domains) >= placement.count
    return rules
