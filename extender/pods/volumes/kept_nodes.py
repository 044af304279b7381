"""Keeps a pod's place on the node where one of its volumes was just made, or that we nominate.

kube-scheduler counts a pod on a node only from its choice until the binding ends. A pod whose
claims are provisioned in turn is parked in between, and one whose provisioning failed starts over.
Either is stranded if other pods take its node meanwhile. A nomination would not do, since each
failed cycle clears it. Even ours is written only after the cycle that called for it.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from extender.engine.nodes import Mask, some
from extender.engine.plugins import FilterKind, NodeFilter, PluginResult
from extender.engine.rules import Blocked, Rule
from extender.pods.cluster.assumed import KEPT_NODE_RELEASED, AssumedPod, Basis
from extender.pods.cluster.pod import Pod
from extender.pods.framework.context import Context
from extender.pods.framework.plugin import PodPlugin

KEPT: Rule[Any] = Rule(
    "kept",
    requires="The pod leaves room for any pod of at least its priority that is on its way "
    "to the node, and that kube-scheduler does not count yet",
    waits_for="another pod to be placed",
    remedy="nothing, unless it lasts: then run doctor",
)
_REFUSAL = KEPT.refusal(
    "node(s) cannot take the pod yet: they are kept for a pod that is being placed there"
)


class KeptNodes(PodPlugin):
    rules = (KEPT,)

    def __init__(self, context: Context) -> None:
        self._context = context

    def assess(self, pod: Pod, offered: Mask) -> PluginResult | None:
        context = self._context
        uncounted = context.assumed.uncounted()
        own = {each.node for each in uncounted if each.pod.uid == pod.uid}
        kept = [
            each
            for each in uncounted
            if each.pod.priority >= pod.priority and each.node not in own and self._still_fits(each)
        ]
        if not kept:
            return None
        result = PluginResult()
        blocked = self._short_of_resources(pod, kept)
        specs = (pod.spec, *(each.pod.spec for each in kept))
        if any(spec.host_ports or spec.affinity_terms for spec in specs):
            with suppress(Blocked):  # The model cannot judge the pod.
                work, snapshot = (
                    context.work_for(pod, result),
                    context.model.snapshot(),
                )
                for each in kept:
                    snapshot.assign(each.pod, each.node)
                blocked |= context.model.feasible(pod, work) & ~snapshot.feasible(pod, work)
        if not some(blocked & offered):
            return None
        result.depends_on.add(KEPT_NODE_RELEASED)
        result.retry_on_timer = True  # The pods in flight can go elsewhere.
        result.filters = [NodeFilter(~blocked, _REFUSAL, FilterKind.PROVISIONAL)]
        return result

    def _still_fits(self, kept: AssumedPod) -> bool:
        model, at = self._context.model, self._context.index.find(kept.node)
        return all(model.free(name)[at] >= need for name, need in kept.pod.spec.requests.items())

    def _short_of_resources(self, pod: Pod, kept: Sequence[AssumedPod]) -> Mask:
        needs: dict[str, Counter[str]] = defaultdict(Counter)
        for each in kept:
            needs[each.node].update(each.pod.spec.requests)
        bases = (basis for basis in Basis if basis is not Basis.CHOSEN)
        others = self._context.assumed.requests_on(needs, bases, pod, {e.pod.uid for e in kept})
        return self._context.model.short_beside(pod, needs, others)
