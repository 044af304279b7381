"""The live model of the cluster, and snapshots of it for what-if."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace as replace_fields
from functools import partial
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from extender.engine.nodes import Mask, NodeIndex, Positions, Values, some
from extender.engine.plugins import NodeFilter, passing
from extender.engine.rules import Blocked
from extender.engine.signals import Clock, Signals
from extender.kube.store import Store
from extender.pods.cluster import node_filters, pod_filters, scores
from extender.pods.cluster.deferred import LIMIT, WorkLimit
from extender.pods.cluster.matches import NODES_PER_TERM
from extender.pods.cluster.namespaces import Namespaces
from extender.pods.cluster.node_infos import NodeInfos
from extender.pods.cluster.node_verdicts import NODES_CHANGED
from extender.pods.cluster.nodes import Node
from extender.pods.cluster.pod import Pod
from extender.pods.cluster.pod_counts import (
    Cycle,
    Layer,
    PodCounts,
    requested,
)
from extender.pods.cluster.pod_table import PodTable
from extender.pods.cluster.terms import Term

POD_LEFT = ("pods on nodes", "left")
"""A pod has left its node or its nomination, or has changed there."""
POD_JOINED = ("pods on nodes", "joined")
"""A pod has been bound, or has changed on its node."""

_COUNTED = operator.attrgetter(
    "node", "spec", "labels", "deleting", "owner", "owner_kind", "claims"
)


class ScoreParts(NamedTuple):
    """kube-scheduler's points for some nodes."""

    preferences: Values
    """For affinity, spreading and PreferNoSchedule taints."""
    load: Values
    """For free CPU and memory."""


class _Placements:
    """The pods that take room on a node: the bound ones, and by priority the nominated ones."""

    def __init__(self, index: NodeIndex, signals: Signals, clock: Clock) -> None:
        self._new_table = partial(PodTable, index, signals, clock)
        self.bound = self._new_table()
        self.nominated: dict[int, PodTable] = {}
        """The records in these have their nominated node as `node`, and are still `waiting`."""

    def get(self, key: str) -> Pod | None:
        found = (table.get(key) for table in (self.bound, *self.nominated.values()))
        return next(filter(None, found), None)

    def put(self, key: str, new: Pod | None) -> tuple[Pod | None, Pod | None]:
        """Returns the pod that is no longer counted, and the one that now is."""
        old = self.get(key)
        if old and new and not (old.waiting or new.waiting) and _COUNTED(old) == _COUNTED(new):
            self.bound.keep(new)
            return None, None
        if old:
            (self.nominated[old.priority] if old.waiting else self.bound).remove(old)
        if new and new.waiting and new.priority not in self.nominated:
            self.nominated[new.priority] = self._new_table()
        if new:
            (self.nominated[new.priority] if new.waiting else self.bound).add(new)
        if old and old.waiting and not self.nominated[old.priority]:
            del self.nominated[old.priority]
        return old, new


class Model(ABC):
    """What the live model and its snapshots can both be asked.

    The methods that take a WorkLimit raise Blocked when the model cannot judge the pod, now or
    ever. That does not mean that kube-scheduler would refuse it. A pod never counts against itself.
    """

    nodes: NodeInfos
    namespaces: Namespaces
    _clock: Clock
    _cordoned: Sequence[str] = ()

    @abstractmethod
    def snapshot(self) -> "Snapshot": ...

    @abstractmethod
    def _layers(self) -> list[tuple[_Placements, int]]:
        """The live pods first, then those that are added to them (+1) or taken away (-1)."""

    @abstractmethod
    def _placed(self, key: str) -> Pod | None: ...

    def free(self, resource: str) -> Values:
        """Allocatable less the requests of the bound pods. 0 where there is no Node."""
        layers = [(each.bound, sign) for each, sign in self._layers()]
        used = requested(self.nodes.index, resource, layers)
        return (self.nodes.allocatable(resource) - used) * self.nodes.exists.values

    def pods_on(self, node: str) -> list[Pod]:
        """The bound pods that have not finished, in order of key."""
        keys = {key for each, _ in self._layers() for key in each.bound.by_node.get(node, ())}
        pods = map(self._placed, sorted(keys))
        return [pod for pod in pods if pod and pod.node == node and not pod.waiting]

    def pods_matching(self, pod: Pod, term: Term, work: WorkLimit) -> Iterator[Pod]:
        """The other bound pods that one of the pod's terms selects."""
        counts = self._cycle(pod, work).bound.matching([term], with_terminating=True)
        for at in np.flatnonzero(counts).tolist():
            others = self.pods_on(self.nodes.index.names[at])
            work.spend(len(others) // NODES_PER_TERM + term.size, "pods that it avoids")
            for other in others:
                covered = self.namespaces.covers(term, other.namespace) and other.key != pod.key
                if covered and term.selects(other.labels):
                    yield other

    def feasible(self, pod: Pod, work: WorkLimit) -> Mask:
        """The nodes that kube-scheduler's filters would pass, its volume filters aside."""
        cycle, depends_on = self._cycle(pod, work), work.result.depends_on
        depends_on.add(NODES_CHANGED)
        admission = node_filters.admission(cycle, name_taints=False)
        admitted = passing(self.nodes.exists.values, admission)
        fits = passing(admitted, (*node_filters.room(cycle), *pod_filters.anti_affinity(cycle)))
        needing_pods = [*pod_filters.spread(cycle), *pod_filters.affinity(cycle)]
        fits = passing(fits, needing_pods)
        if some(admitted & ~fits):
            depends_on.update([POD_LEFT, POD_JOINED] if needing_pods else [POD_LEFT])
        return fits

    def filters(
        self, pod: Pod, work: WorkLimit, of_volumes: Iterable[NodeFilter] = ()
    ) -> Iterator[NodeFilter]:
        """What `feasible` checks, each with its reason, in kube-scheduler's order."""
        cycle = self._cycle(pod, work)
        yield from node_filters.admission(cycle, name_taints=True)
        yield from node_filters.room(cycle)
        yield from of_volumes
        yield from pod_filters.spread(cycle)
        yield from pod_filters.affinity(cycle)
        yield from pod_filters.anti_affinity(cycle)

    def scores(self, pod: Pod, among: Mask, work: WorkLimit) -> Values:
        """kube-scheduler's points if `among` were the nodes that passed, and 0 for the others.

        An extender's score of 1 with a weight of 1 is worth 10 of them.
        """
        return scores.total(self._cycle(pod, work), among & self.nodes.exists.values)

    def admitting(self, pod: Pod, work: WorkLimit) -> Mask:
        """The nodes that would take the pod if they were empty. Raises Blocked."""
        filters = node_filters.admission(self._cycle(pod, work), name_taints=False)
        return passing(self.nodes.exists.values, filters)

    def unobstructed(self, pod: Pod, work: WorkLimit) -> Mask:
        """The nodes that admit the pod, and where no bound pod is in its way. Raises Blocked."""
        cycle = self._cycle(pod, work)
        cycle.nominated = replace_fields(cycle.nominated, layers=[])
        filters = (*node_filters.room(cycle), *pod_filters.anti_affinity(cycle))
        return passing(self.admitting(pod, work), filters)

    def score_parts(self, pod: Pod, among: Positions, work: WorkLimit) -> ScoreParts:
        """Unlike kube-scheduler it counts nominated pods, or a burst would all get one node."""
        cycle = self._cycle(pod, work)
        layers = [*cycle.bound.layers, *cycle.nominated.layers]
        cycle.bound = replace_fields(cycle.bound, layers=layers)
        return ScoreParts(scores.preferences(cycle, among), scores.load(cycle, among))

    def _cycle(self, pod: Pod, work: WorkLimit) -> Cycle:
        if problem := pod.spec.problem:
            raise Blocked(LIMIT.refusal(f"node(s) refused: the pod cannot be judged: {problem}"))
        layers = self._layers()
        if itself := self._placed(pod.key):
            alone = _Placements(self.nodes.index, Signals(), self._clock)
            alone.put(pod.key, itself)
            layers.append((alone, -1))
        live, *others = [(each.bound, sign) for each, sign in layers]
        nominated = [
            (table, sign)
            for each, sign in layers
            for priority, table in each.nominated.items()
            if priority >= pod.priority
        ]

        def counts(tables: list[Layer]) -> PodCounts:
            return PodCounts(pod, tables, self.nodes.index, self.namespaces, work)

        bound = counts([live, *(each for each in others if each[0])])
        return Cycle(pod, self.nodes, self._cordoned, bound, counts(nominated), work)


class LiveModel(Model):
    """Follows the stores, apart from what a simulation pretends in them."""

    def __init__(
        self, pods: Store[Pod], nodes: Store[Node], index: NodeIndex, signals: Signals, clock: Clock
    ) -> None:
        self.nodes = NodeInfos(index, nodes, signals)
        self.placements = _Placements(index, signals, clock)
        self.namespaces = Namespaces()
        self.generation = 0
        """Rises with each change to `placements`."""
        self._signals = signals
        self._clock = clock
        pods.subscribe(self._on_pod, real_only=True)

    def snapshot(self) -> "Snapshot":
        return Snapshot(self)

    def _layers(self) -> list[tuple[_Placements, int]]:
        return [(self.placements, +1)]

    def _placed(self, key: str) -> Pod | None:
        return self.placements.get(key)

    def _on_pod(self, key: str, old: Pod | None, new: Pod | None) -> None:
        placed = None
        if new and new.node and not new.finished:
            placed = new
        elif new and new.waiting and new.nominated_node:
            placed = replace(new, node=new.nominated_node)
        elif not (old and (old.node or old.nominated_node)):
            return
        left, joined = self.placements.put(key, placed)
        self.generation += 1
        # A nominated pod that stays on its node, bound or not, frees nothing.
        if left and not (joined and _COUNTED(left) == _COUNTED(joined)):
            self._signals.emit(POD_LEFT)
        if joined and not joined.waiting:
            self._signals.emit(POD_JOINED)


class Snapshot(Model):
    """The live model with some pods moved. It copies nothing, and never changes the live model.

    Later changes to the cluster show through, except for the pods that were moved here.
    """

    def __init__(self, live: LiveModel) -> None:
        self.nodes, self.namespaces = live.nodes, live.namespaces
        self._clock = live._clock
        self._live = live
        self._generation = live.generation
        self._moved: set[str] = set()
        unheard = Signals()
        self._assigned = _Placements(live.nodes.index, unheard, self._clock)
        self._hidden = _Placements(live.nodes.index, unheard, self._clock)
        """The live model's records of the moved pods."""

    def assign(self, pod: Pod, node: str) -> None:
        """Count the pod as bound to the node, and no longer wherever it was bound or nominated."""
        self._move(pod.key, replace(pod, node=node, nominated_node="", waiting=False))

    def unassign(self, pod: Pod) -> None:
        """Count the pod on no node."""
        self._move(pod.key, None)

    def restore(self, key: str) -> None:
        """Count the pod as the live model does."""
        if key in self._moved:
            self._moved.remove(key)
            self._hidden.put(key, None)
            self._assigned.put(key, None)

    def cordon(self, node: str) -> None:
        self._cordoned = [*self._cordoned, node]

    def snapshot(self) -> "Snapshot":
        copy = Snapshot(self._live)
        copy._cordoned = self._cordoned
        for key in self._moved:
            copy._move(key, self._assigned.get(key))
        return copy

    def _move(self, key: str, placed: Pod | None) -> None:
        self._moved.add(key)
        self._hidden.put(key, self._live.placements.get(key))
        self._assigned.put(key, placed)

    def _layers(self) -> list[tuple[_Placements, int]]:
        self._refresh_hidden()
        return [(self._live.placements, +1), (self._assigned, +1), (self._hidden, -1)]

    def _refresh_hidden(self) -> None:
        if self._generation != self._live.generation:
            self._generation = self._live.generation
            for key in self._moved:
                self._hidden.put(key, self._live.placements.get(key))

    def _placed(self, key: str) -> Pod | None:
        return (self._assigned if key in self._moved else self._live.placements).get(key)
