"""Which nodes HwameiStor's storage controller accepts for a replica.

This is the controller's reading of affinity and tolerations, with its departures from Kubernetes.
A placement that it disagrees with leaves the claim pinned, so here its reading is the right one.
"""

from collections import Counter
from collections.abc import Mapping

import orjson
from cachetools import LRUCache, TTLCache

from extender.engine.nodes import Mask
from extender.engine.signals import Topic
from extender.kube.fields import Fields
from extender.kube.selectors import Requirement, Selector, read_requirement, read_selector
from extender.pods.claims import Preferences
from extender.pods.context import Context
from extender.pods.nodes import Node, Taint
from extender.pods.pod import Pod

NODES_CHANGED = ("node labels and taints", "")
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
# Longer than kube-scheduler's own retry, so a waiting pod's selectors stay tracked.
IDLE_SELECTOR_LIMIT = 900.0
MOST_SELECTORS = 1000


def _pods_moved(selector: Selector) -> Topic:
    return ("pods matching", str(hash(selector)))


class ControllerView:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._by_labels_and_taints: LRUCache[Preferences, Mask] = LRUCache(256)
        self._pods_on: TTLCache[Selector, Counter[str]] = TTLCache(
            MOST_SELECTORS, IDLE_SELECTOR_LIMIT, context.clock
        )
        context.nodes.subscribe(self._on_node)
        context.pods.subscribe(self._on_pod)

    def accepts(self, preferences: Preferences, topics: set[Topic]) -> Mask:
        """Adds what the answer depends on to `topics`. Raises ValueError on malformed JSON."""
        index = self._context.index
        affinity = Fields(orjson.loads(preferences.affinity or "{}"), "affinity")
        topics.add(NODES_CHANGED)
        accepted = self._by_labels_and_taints.get(preferences)
        if accepted is None or len(accepted) != len(index):
            accepted = self._by_labels_and_taints[preferences] = self._judge(affinity, preferences)
        for kind, wanted in (("podAffinity", True), ("podAntiAffinity", False)):
            for term in affinity.child(kind).children(_REQUIRED):
                selector = read_selector(term.child("labelSelector"))
                if term.has("labelSelector") and not selector.problem:
                    # It looks at the node itself, whatever the topologyKey, and at all namespaces.
                    accepted = accepted & (index.only(self._nodes_of(selector)) == wanted)
                    topics.add(_pods_moved(selector))
        return accepted

    def _judge(self, affinity: Fields, preferences: Preferences) -> Mask:
        listed = Fields({"tolerations": orjson.loads(preferences.tolerations or "[]")})
        tolerations = listed.children("tolerations")
        # It requires every term, not any, and looks for matchFields among the labels.
        terms = affinity.child("nodeAffinity").child(_REQUIRED).children("nodeSelectorTerms")
        requirements = [
            read_requirement(expression)
            for term in terms
            for expression in (*term.children("matchExpressions"), *term.children("matchFields"))
        ]

        def accepted(node: Node) -> bool:
            return all(_meets(node.labels, each) for each in requirements) and all(
                any(_tolerates(each, taint) for each in tolerations) for taint in node.taints
            )

        index, nodes = self._context.index, self._context.nodes
        return index.only(name for name in index.names if accepted(nodes.get(name) or Node({}, ())))

    def _nodes_of(self, selector: Selector) -> Counter[str]:
        counts = self._pods_on.get(selector)
        if counts is None:
            pods = self._context.pods
            counts = Counter(pod.node for pod in pods if pod.node and selector.matches(pod.labels))
        self._pods_on[selector] = counts
        return counts

    def _on_node(self, _name: str, _old: Node | None, _new: Node | None) -> None:
        self._by_labels_and_taints.clear()
        self._context.signals.emit(NODES_CHANGED)

    def _on_pod(self, _key: str, old: Pod | None, new: Pod | None) -> None:
        if old and new and (old.node, old.labels) == (new.node, new.labels):
            return
        for pod, change in ((old, -1), (new, +1)):
            if not pod or not pod.node:
                continue
            for selector, counts in list(self._pods_on.items()):
                if selector.matches(pod.labels):
                    counts[pod.node] += change
                    if not counts[pod.node]:
                        del counts[pod.node]
                    self._context.signals.emit(_pods_moved(selector))


def _meets(labels: Mapping[str, str], requirement: Requirement) -> bool:
    if requirement.operator in ("Gt", "Lt"):
        return False
    if requirement.operator == "NotIn" and requirement.key not in labels:
        return False
    return requirement.matches(labels)


def _tolerates(toleration: Fields, taint: Taint) -> bool:
    if (toleration.text("key"), toleration.text("effect")) != (taint.key, taint.effect):
        return False
    operator = toleration.text("operator")
    return operator == "Exists" or (operator == "Equal" and toleration.text("value") == taint.value)
