"""Which nodes kube-scheduler would accept, and which it would prefer, if it looked at them all."""

import itertools
from collections import Counter
from contextlib import suppress

import numpy as np
from msgspec import Struct

from extender.engine.decision import Decision
from extender.engine.nodes import Mask, Values, some
from extender.engine.plugins import PluginResult
from extender.engine.rules import Blocked
from extender.pods.cluster.pod import Pod
from extender.pods.cluster.scores import MARGIN, POINTS_PER_GRADE
from extender.pods.framework.context import Context
from extender.pods.volumes.storage import Storage

NODES_SEARCHED_FOR_VICTIMS = 32


class Ranking(Struct, frozen=True):
    best: str
    good: Mask
    """The nodes that are about as good."""


class BestNodes:
    def __init__(self, context: Context, storage: Storage) -> None:
        self._context = context
        self._storage = storage
        self._index = context.index
        self._turns = itertools.count()

    def feasible(self, pod: Pod, reads: PluginResult) -> Mask:
        """`reads` gets what this depends on. Raises Blocked while the model is still working."""
        work = self._context.work_for(pod, reads)
        try:
            nodes = self._context.in_flight.feasible(pod, work)
        except Blocked as blocked:
            if blocked.provisional:
                raise
            nodes = self._context.model.nodes.exists.values  # kube-scheduler tells us, one by one.
        return self._storage.within_reach(pod, nodes)

    def rank(self, pod: Pod, decision: Decision, reads: PluginResult) -> Ranking:
        """Of the nodes that pass, or else of the viable ones. Raises Blocked like `feasible`."""
        among = decision.passed if some(decision.passed) else decision.viable
        (positions,) = among.nonzero()
        if len(positions) == 1:
            return Ranking(self._index.names[positions[0]], among)
        total = decision.scores(positions) * POINTS_PER_GRADE
        preference: Values = decision.preferences(positions)
        try:
            work = self._context.work_for(pod, reads)
            theirs = self._context.in_flight.score_parts(pod, positions, work)
            total = total + theirs.preferences + theirs.load
            preference = preference + theirs.preferences
        except Blocked as blocked:
            if blocked.provisional:
                raise
        (tied,) = (total == total.max()).nonzero()
        best = tied[next(self._turns) % len(tied)]
        good = self._index.nowhere()
        good[positions] = (total >= total[best] - MARGIN) & (preference >= preference[best])
        return Ranking(self._index.names[positions[best]], good)

    def worth_evicting_on(self, pod: Pod, among: Mask) -> str:
        """A node where the pod would have the resources once those of lower priority were gone."""
        model, work = self._context.in_flight, self._context.work_for(pod)
        with suppress(Blocked):
            among = among & self._storage.within_reach(pod, model.admitting(pod, work))
        positions = np.flatnonzero(among)
        if not len(positions):
            return ""
        free = {name: model.free(name) for name in pod.spec.requests}
        first = next(self._turns) * NODES_SEARCHED_FOR_VICTIMS % len(positions)
        for at in np.roll(positions, -first)[:NODES_SEARCHED_FOR_VICTIMS].tolist():
            node, freed = self._index.names[int(at)], Counter[str]()
            for other in model.pods_on(node):
                if other.priority < pod.priority:
                    freed.update(other.spec.requests)
            needs = pod.spec.requests.items()
            if freed and all(free[name][at] + freed[name] >= need for name, need in needs):
                return node
        return ""
