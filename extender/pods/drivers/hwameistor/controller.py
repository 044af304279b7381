"""Which nodes HwameiStor's storage controller accepts for a replica.

This is the controller's reading of affinity and tolerations, with its departures from Kubernetes.
A placement that it disagrees with leaves the claim pinned, so here its reading is the right one.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import orjson
from cachetools import LRUCache

from extender.engine.nodes import UNKNOWN, Column, Mask
from extender.kube.fields import Fields
from extender.kube.selectors import Requirement, read_requirement, read_selector
from extender.pods.affinity import AffinityAndTolerations
from extender.pods.context import Context
from extender.pods.deferred import Steps, WorkLimit
from extender.pods.matches import NODES_PER_TERM, MatchTracker
from extender.pods.nodes import Node, Taint
from extender.pods.pod import Pod

NODES_CHANGED = ("node labels and taints", "")
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
CHARACTERS_PER_TERM = 30
_WHAT = "affinity terms and tolerations"


@dataclass(slots=True)
class _Verdicts:
    """By labels and taints alone."""

    accepted: Column[np.bool_]
    judged: int = 0
    """The positions below this are done, but for those that have changed since."""
    changed: set[int] = field(default_factory=set)


def spend_on(texts: AffinityAndTolerations, work: WorkLimit) -> None:
    """For reading them once. Raises Blocked."""
    work.spend(sum(map(len, texts)) // CHARACTERS_PER_TERM, _WHAT)


class ControllerView:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._verdicts: LRUCache[int, _Verdicts] = LRUCache(256)
        # It looks at the pods of all namespaces.
        self._pods = MatchTracker(context, "pods matching", lambda _: context.pods)
        context.nodes.subscribe(self._on_node)
        context.pods.subscribe(self._on_pod)

    def accepts(self, texts: AffinityAndTolerations, namespace: str, work: WorkLimit) -> Mask:
        """Raises Blocked, and ValueError on malformed JSON."""
        index = self._context.index
        spend_on(texts, work)
        work.assessment.depends_on.add(NODES_CHANGED)
        affinity = Fields(orjson.loads(texts.affinity or "{}"), "affinity")
        key = hash(texts)
        verdicts = self._verdicts.setdefault(key, _Verdicts(Column(index, np.bool_)))
        if verdicts.changed or verdicts.judged < len(index):
            judge = partial(self._judge, texts, verdicts)
            work.finish(("node verdicts", str(key)), "matching its affinity to the nodes", judge)
        accepted = verdicts.accepted.values.copy()
        for kind, wanted in (("podAffinity", True), ("podAntiAffinity", False)):
            for term in affinity.child(kind).children(_REQUIRED):
                selector = read_selector(term.child("labelSelector"))
                if term.has("labelSelector") and not selector.problem:
                    # It looks at the node itself, whatever the topologyKey.
                    nodes = self._pods.find(namespace, selector, work).count_on
                    work.spend(len(nodes) // NODES_PER_TERM, _WHAT)
                    accepted &= index.only(nodes) == wanted
        return accepted

    def tick(self) -> None:
        self._pods.tick()

    def _judge(self, texts: AffinityAndTolerations, verdicts: _Verdicts) -> Steps:
        yield sum(map(len, texts)) // CHARACTERS_PER_TERM
        listed = Fields({"tolerations": orjson.loads(texts.tolerations or "[]")})
        tolerations = listed.children("tolerations")
        # It requires every term, not any, and looks for matchFields among the labels.
        affinity = Fields(orjson.loads(texts.affinity or "{}"), "affinity")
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
        while verdicts.changed or verdicts.judged < len(index):
            yield 2 + len(requirements) + len(tolerations)
            at = next(iter(verdicts.changed), verdicts.judged)
            node = nodes.get(index.names[at]) or Node({}, ())
            verdicts.accepted.values[at] = at != UNKNOWN and accepted(node)
            verdicts.changed.discard(at)
            verdicts.judged = max(verdicts.judged, at + 1)

    def _on_node(self, name: str, _old: Node | None, _new: Node | None) -> None:
        at = self._context.index.add(name)
        for verdicts in list(self._verdicts.values()):
            if at < verdicts.judged:
                verdicts.changed.add(at)
        self._context.signals.emit(NODES_CHANGED)

    def _on_pod(self, _key: str, old: Pod | None, new: Pod | None) -> None:
        for namespace in self._pods.tracked:
            self._pods.move(namespace, old, new)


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
