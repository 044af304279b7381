"""Which nodes we pick when a pod's claims need them before kube-scheduler has chosen.

It still chooses among those that we pick, but cannot add to them, so the pod's wishes count here.
"""

import itertools

import numpy as np

from extender.engine.nodes import Column, Mask, Values, best_of
from extender.engine.plugins import FeasibleNodes
from extender.engine.scores import TOP_SCORE
from extender.pods.cluster.node_infos import NodePreferences
from extender.pods.cluster.pod import Pod
from extender.pods.volumes.claim_patches import ReplicaPlacement
from extender.pods.volumes.demand import Demand
from extender.pods.volumes.storage import Storage


class Chooser:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._index = storage.index
        self._turns = itertools.count(1)
        self._last_chosen = Column(storage.index, np.int64, keeps_nodes=False)

    def node(self, pod: Pod, among: Mask, wishes: NodePreferences, feasible: FeasibleNodes) -> str:
        merits = (
            self._index.only([pod.nominated_node]),
            wishes.preferred,
            -self._storage.context.model.siblings(pod),
            # We cannot see the nodes' load, so those that score nearly the same take turns.
            np.minimum(feasible.scores, TOP_SCORE - 1),
            -self._last_chosen.values,
            feasible.scores,
        )
        at = best_of(among, merits)
        self._last_chosen.values[at] = next(self._turns)
        return self._index.names[at]

    def with_peers(
        self,
        node: str,
        steering: ReplicaPlacement,
        demand: Demand,
        wishes: NodePreferences,
        feasible: FeasibleNodes,
        room: Values,
    ) -> list[str]:
        """A peer is where the pod goes if its node fails, so it should be able to run there."""
        index, chosen = self._index, list(dict.fromkeys((node, *steering.fixed)))
        has_data = np.zeros(len(index), np.int64)
        for each in demand.existing:
            if placed := self._storage.placed_volume(each.name):
                has_data += index.only(placed.nodes)
        while len(chosen) < steering.count:
            taken = index.only(chosen)
            new_zone = ~np.isin(wishes.zones, wishes.zones[taken])
            merits = has_data, wishes.selected, feasible.allowed, new_zone, feasible.offered, room
            chosen.append(index.names[best_of(steering.open & ~taken, merits)])
        return sorted(chosen)
