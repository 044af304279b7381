"""Keeps a pod's place on the node where one of its volumes was just made, or that we nominate.

kube-scheduler counts a pod on a node only from its choice until the binding ends. A pod whose
claims are provisioned in turn is parked in between. One whose provisioning fails, or a write to one
of whose claims does, starts over. Each is stranded if other pods take its node meanwhile.

A nomination would not do, since each failed cycle clears it. Even ours is written only after the
cycle that called for it.
"""

import functools
from typing import Any

from extender.engine.nodes import Mask
from extender.engine.plugins import PluginResult
from extender.engine.rules import Rule
from extender.pods.cluster.assumed import KEPT_NODE_RELEASED, AssumedPod
from extender.pods.cluster.pod import Pod
from extender.pods.framework.context import Context
from extender.pods.framework.kept_room import KeptRoom, leave_room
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
        context, uncounted = self._context, self._context.assumed.uncounted
        if not uncounted:
            return None
        own_node = own.node if (own := uncounted.get(pod.uid)) else ""
        free = functools.cache(context.model.free)

        def still_fits(other: AssumedPod) -> bool:
            at = context.index.find(other.node)
            return all(free(name)[at] >= need for name, need in other.pod.spec.requests.items())

        kept = [
            KeptRoom(each.node, each.pod.spec.requests, each.pod, is_a_guess=True)
            for each in uncounted.values()
            if each.pod.priority >= pod.priority and each.node != own_node and still_fits(each)
        ]
        if result := leave_room(context, pod, offered, kept, _REFUSAL, _REFUSAL):
            result.depends_on.add(KEPT_NODE_RELEASED)
        return result
