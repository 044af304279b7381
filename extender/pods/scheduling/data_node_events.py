"""Posts an Event on a pod that cannot run on the node that has its data.

It follows the pod watch, not the filter call: kube-scheduler does not offer us a node that is
cordoned, full or dead, and does not call at all if the volume's affinity rules out the rest.
"""

from contextlib import suppress
from functools import partial

from extender.engine.decision import Decision
from extender.engine.nodes import Mask
from extender.engine.plugins import FilterKind, PluginResult
from extender.engine.rules import Blocked
from extender.pods.cluster.nodes import Node
from extender.pods.cluster.pod import Pod
from extender.pods.framework.context import Context
from extender.pods.scheduling.data_node_causes import ADVICE, why_not_beside_data
from extender.pods.scheduling.decider import Decider
from extender.pods.volumes.plugin import VolumePlugin
from extender.pods.volumes.ties import ties_of

REASON = "DataNodeUnavailable"
SETTLE_SECONDS = 2.0
"""A pod that is only parked for a moment is placed by then, and costs nothing."""
REFRESH_SECONDS = 120.0
"""The cause can change with any pod on the node, and Events expire."""
SECONDS_PER_POD = 0.05
"""Spaces the looks out, since they share the event loop with kube-scheduler's calls."""


class DataNodeEvents:
    def __init__(self, context: Context, volumes: VolumePlugin, decider: Decider) -> None:
        self._context = context
        self._volumes = volumes
        self._decider = decider
        self._data_nodes: dict[str, frozenset[str]] = {}
        """By the key of each unschedulable pod with claims, as of the last look."""
        self._due: dict[str, None] = {}
        """Keys, in order of arrival."""
        context.pods.subscribe(self._on_pod, real_only=True)
        context.nodes.subscribe(self._on_node, real_only=True)

    def start(self) -> None:
        for key in self._data_nodes:
            self._look_after(SETTLE_SECONDS, key)

    def _on_pod(self, key: str, _old: Pod | None, new: Pod | None) -> None:
        ours = new and new.claims and self._context.is_ours(new)
        if new and ours and new.unschedulable:
            if key not in self._data_nodes:
                self._data_nodes[key] = frozenset()
                self._look_after(SETTLE_SECONDS, key)
        elif self._data_nodes.pop(key, None) is not None:
            self._due.pop(key, None)
            self._context.deadlines.cancel((REASON, key))

    def _on_node(self, name: str, _old: Node | None, _new: Node | None) -> None:
        for key, nodes in self._data_nodes.items():
            if name in nodes:
                self._look_after(SETTLE_SECONDS, key)

    def _look_after(self, seconds: float, key: str) -> None:
        if self._context.acting:
            self._context.deadlines.after((REASON, key), seconds, partial(self._enqueue, key))

    def _enqueue(self, key: str) -> None:
        self._due[key] = None
        if REASON not in self._context.deadlines:
            self._look_at_next()

    def _look_at_next(self) -> None:
        if not self._due:
            return
        del self._due[key := next(iter(self._due))]
        self._context.deadlines.after(REASON, SECONDS_PER_POD, self._look_at_next)
        self._look_after(REFRESH_SECONDS, key)
        if self._context.acting and (pod := self._context.pods.get(key)):
            with self._context.guard(pod), suppress(Blocked):
                self._report(pod)

    def _report(self, pod: Pod) -> None:
        """Raises Blocked if the model cannot judge the pod now."""
        ties = ties_of(pod, self._volumes)
        self._data_nodes[pod.key] = frozenset(node for tie in ties for node in tie.nodes)
        if cause := why_not_beside_data(pod, self._volumes, partial(self._decide, pod)):
            remedy = f". To free it: {ADVICE[cause.rule][1]}" if cause.rule in ADVICE else ""
            message = f"The pod cannot run: {cause.message}{remedy}"
            self._context.warn(pod, REASON, message, cause.rule)

    def _decide(self, pod: Pod, nodes: Mask) -> Decision:
        """By the final filters only: a wait of a moment is no cause to report."""
        result = PluginResult()
        work = self._context.work_for(pod, result)
        result.filters = list(self._context.model.filters(pod, work))
        ours = self._decider.decide(pod, nodes).results
        return Decision(nodes, [result, *ours], ignoring=set(FilterKind) - {FilterKind.FINAL})
