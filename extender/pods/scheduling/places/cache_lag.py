"""Covers the moment in which kube-scheduler knows that a pod has left, and we do not yet.

It then offers a node that our cache shows as taken. Passing that node would give a tied pod's
place away before we had opened it.
"""

from contextlib import suppress

import numpy as np

from extender.engine.budget import BURST_SECONDS, FREE_WAIT, Awaited
from extender.engine.nodes import Mask, some
from extender.engine.plugins import FilterKind, NodeFilter, PluginResult, Refusal
from extender.engine.rules import Blocked
from extender.pods.cluster.model import POD_LEFT
from extender.pods.cluster.node_verdicts import NODES_CHANGED
from extender.pods.cluster.nodes import Node
from extender.pods.cluster.pod import Pod
from extender.pods.framework.context import Context
from extender.pods.scheduling.places.table import Places

LAG_LIMIT = 10.0
"""Seconds. If nothing has left the node by then, it is our model that is wrong."""


class _Lagging(PluginResult):
    def __init__(self, nodes: Mask, refusal: Refusal, since: float) -> None:
        super().__init__()
        self.filters = [NodeFilter(~nodes, refusal, FilterKind.PROVISIONAL)]
        self.depends_on = {POD_LEFT, NODES_CHANGED}
        self.retry_on_timer = True
        self._since = since

    def settling(self, contended: Mask) -> list[Awaited]:
        until, free_until = self._since + BURST_SECONDS, self._since + FREE_WAIT
        return [Awaited(topic, until, free_until) for topic in self.depends_on]


class CacheLag:
    def __init__(self, context: Context, places: Places, refusal: Refusal) -> None:
        self._context = context
        self._places = places
        self._refusal = refusal
        self._doubted: dict[str, float] = {}
        """By node: since when kube-scheduler has disagreed with our cache."""
        context.pods.subscribe(self._on_pod, real_only=True)
        context.nodes.subscribe(self._on_node, real_only=True)

    def check(self, pod: Pod, offered: Mask) -> PluginResult | None:
        context = self._context
        if not some(taken := offered & self._taken(pod)):
            return None
        now, names = context.clock(), context.index.names
        nodes = (names[at] for at in np.flatnonzero(taken).tolist())
        since = {n: self._doubted.setdefault(n, now) for n in nodes if self._has_tied_pods(n, pod)}
        if recent := {node: moment for node, moment in since.items() if now < moment + LAG_LIMIT}:
            return _Lagging(context.index.only(recent), self._refusal, max(recent.values()))
        return None

    def _taken(self, pod: Pod) -> Mask:
        """A pod that was refused before is retried the moment that anything changes, so only it
        is worth the check of cordons, ports and anti-affinity too."""
        model = self._context.model
        taken = self._context.index.nowhere()
        if pod.attempted:
            with suppress(Blocked):
                work = self._context.work_for(pod)
                taken = ~model.unobstructed(pod, work)
        else:
            for name in pod.spec.requests.keys() & {"cpu", "memory"}:
                taken |= model.free(name) < pod.spec.requests[name]
        return taken & model.nodes.exists.values

    def _has_tied_pods(self, node: str, pod: Pod) -> bool:
        bound = (each for each in self._context.model.pods_on(node) if each.owner and each.claims)
        waiting = map(self._context.pods.get, self._places.waiting_for[node])
        return any(
            each and each.uid != pod.uid and each.priority >= pod.priority
            for each in (*bound, *waiting)
        )

    def _on_pod(self, _key: str, old: Pod | None, new: Pod | None) -> None:
        if self._doubted and old and (not new or new.finished):
            self._doubted.pop(old.node, None)

    def _on_node(self, name: str, _old: Node | None, _new: Node | None) -> None:
        self._doubted.pop(name, None)
