"""Which nodes HwameiStor's storage controller accepts for a replica.

This is the controller's reading of affinity and tolerations, with its departures from Kubernetes.
A placement that it disagrees with leaves the claim pinned, so here its reading is the right one.
"""

from collections.abc import Iterable, Mapping
from functools import partial

import numpy as np
import orjson

from extender.engine.nodes import Column, Mask
from extender.engine.signals import Topic
from extender.kube.fields import Fields
from extender.kube.indexes import Index
from extender.kube.selectors import Requirement, read_requirement, read_selector
from extender.pods.cluster.affinity import REQUIRED, AffinityAndTolerations
from extender.pods.cluster.deferred import WorkLimit
from extender.pods.cluster.matches import NODES_PER_TERM, MatchTracker, by_labels
from extender.pods.cluster.node_affinity import node_affinity
from extender.pods.cluster.node_verdicts import CHARACTERS_PER_TERM
from extender.pods.cluster.nodes import Judge, Node, Taint
from extender.pods.cluster.pod import Pod
from extender.pods.drivers.hwameistor.claim_annotations import HOSTNAME
from extender.pods.framework.context import Context

_WHAT = "affinity terms and tolerations"


def spend_on(texts: AffinityAndTolerations, work: WorkLimit) -> None:
    """For reading them once. Raises Blocked."""
    work.spend(sum(map(len, texts)) // CHARACTERS_PER_TERM, _WHAT)


class ControllerView:
    """Its methods raise Blocked, and ValueError on malformed JSON."""

    def __init__(self, context: Context) -> None:
        self._context = context
        # It looks at the pods of all namespaces.
        self._pods = MatchTracker(
            "pods matching", lambda _: context.pods, by_labels, context.signals, context.clock
        )
        self.nameable = Column(context.index, np.bool_)
        """It knows a node only by its labels, so these are those with a hostname of their own."""
        self.cordoned = Column(context.index, np.bool_)
        context.nodes.subscribe(self._on_node)
        self._by_hostname = Index(context.nodes, "hostname", _hostname, self._on_hostname)
        context.pods.subscribe(self._on_pod)

    def accepts(self, texts: AffinityAndTolerations, namespace: str, work: WorkLimit) -> Mask:
        text, verdicts = texts.affinity, self._context.model.nodes.verdicts
        labels = verdicts.of(("controller", text), partial(_by_labels, text), work, len(text))
        return (labels > 0) & self.tolerates(texts, work) & self.by_pods(texts, namespace, work)

    def tolerates(self, texts: AffinityAndTolerations, work: WorkLimit) -> Mask:
        text, verdicts = texts.tolerations, self._context.model.nodes.verdicts
        return verdicts.of(("tolerations", text), partial(_by_taints, text), work, len(text)) > 0

    def by_pods(self, texts: AffinityAndTolerations, namespace: str, work: WorkLimit) -> Mask:
        index = self._context.index
        spend_on(texts, work)
        affinity, accepted = Fields(orjson.loads(texts.affinity or "{}"), "affinity"), index.known()
        for kind, wanted in (("podAffinity", True), ("podAntiAffinity", False)):
            for term in affinity.child(kind).children(REQUIRED):
                selector = read_selector(term.child("labelSelector"))
                if term.has("labelSelector") and not selector.problem:
                    # It looks at the node itself, whatever the topologyKey.
                    nodes = self._pods.find(namespace, selector, work).count_on
                    work.spend(len(nodes) // NODES_PER_TERM, _WHAT)
                    accepted &= index.only(nodes) == wanted
        return accepted

    def hostnames(self, names: Iterable[str]) -> dict[str, str]:
        nodes = ((name, self._context.nodes.get(name)) for name in names)
        return {name: node.labels.get(HOSTNAME, name) if node else name for name, node in nodes}

    def _on_node(self, name: str, _old: Node | None, new: Node | None) -> None:
        at = self._context.index.add(name)
        self.nameable.values[at] = False
        self.cordoned.values[at] = bool(new and new.cordoned)

    def _on_hostname(self, topic: Topic) -> None:
        names = self._by_hostname[topic[1]]
        self.nameable.values[self._context.index.positions(list(names))] = len(names) == 1

    def _on_pod(self, _key: str, old: Pod | None, new: Pod | None) -> None:
        for namespace in list(self._pods.tracked):
            self._pods.move(namespace, old, new)


def _hostname(_name: str, node: Node) -> list[str]:
    return [node.labels[HOSTNAME]] if HOSTNAME in node.labels else []


def _by_labels(text: str) -> tuple[Judge, int]:
    """It requires every term, not any, and looks for matchFields among the labels."""
    requirements = [
        read_requirement(expression)
        for term in node_affinity(text).child(REQUIRED).children("nodeSelectorTerms")
        for expression in (*term.children("matchExpressions"), *term.children("matchFields"))
    ]
    return lambda _, node: all(_meets(node.labels, r) for r in requirements), len(requirements)


def _by_taints(text: str) -> tuple[Judge, int]:
    tolerations = Fields({"tolerations": orjson.loads(text or "[]")}).children("tolerations")

    def judge(_name: str, node: Node) -> int:
        return all(any(_tolerates(each, taint) for each in tolerations) for taint in node.taints)

    return judge, len(tolerations)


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
