"""A pod's wishes about nodes, as Kubernetes reads them, for when we must choose in its place."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import orjson

from extender.engine.nodes import Mask, Values
from extender.kube.fields import Fields
from extender.kube.selectors import Requirement, read_requirement
from extender.pods.affinity import PREFERRED, REQUIRED
from extender.pods.deferred import WorkLimit
from extender.pods.node_verdicts import Judge, NodeVerdicts
from extender.pods.nodes import Node
from extender.pods.pod import Pod

ZONE = "topology.kubernetes.io/zone"


@dataclass(frozen=True, slots=True)
class Wishes:
    preferred: Values
    """The summed weights of its preferred node affinity."""
    selected: Values
    """1 where its nodeSelector matches."""
    zones: Values
    """Equal for the nodes of one zone."""


@dataclass(frozen=True, slots=True)
class _Term:
    on_labels: list[Requirement]
    on_fields: list[Requirement]

    def __len__(self) -> int:
        return len(self.on_labels) + len(self.on_fields)

    def matches(self, name: str, node: Node) -> bool:
        """An empty term matches nothing."""
        return (
            len(self) > 0
            and all(each.matches(node.labels) for each in self.on_labels)
            and all(each.matches({"metadata.name": name}) for each in self.on_fields)
        )


def wishes_of(pod: Pod, verdicts: NodeVerdicts, work: WorkLimit) -> Wishes:
    """Raises Blocked."""
    text, labels = pod.affinity.affinity, pod.node_selector
    return Wishes(
        verdicts.of((PREFERRED, text), partial(judge_preferred, text), work, len(text)),
        verdicts.of(("nodeSelector", *labels.items()), partial(_selected, labels), work),
        verdicts.of(ZONE, lambda: (lambda _, node: hash(node.labels.get(ZONE, "")), 0), work),
    )


def affinity_allows(text: str, verdicts: NodeVerdicts, work: WorkLimit) -> Mask:
    """By its required node affinity. Raises Blocked, and ValueError on malformed JSON."""
    return verdicts.of((REQUIRED, text), partial(judge_required, text), work, len(text)) > 0


def node_affinity(text: str) -> Fields:
    return Fields(orjson.loads(text or "{}"), "affinity").child("nodeAffinity")


def _read_term(term: Fields) -> _Term:
    return _Term(
        [read_requirement(each) for each in term.children("matchExpressions")],
        [read_requirement(each) for each in term.children("matchFields")],
    )


def judge_required(text: str) -> tuple[Judge, int]:
    listed = node_affinity(text).child(REQUIRED).children("nodeSelectorTerms")
    terms = [_read_term(each) for each in listed]

    def judge(name: str, node: Node) -> int:
        return not terms or any(term.matches(name, node) for term in terms)

    return judge, len(terms) + sum(map(len, terms))


def judge_preferred(text: str) -> tuple[Judge, int]:
    listed = node_affinity(text).children(PREFERRED)
    terms = [(each.integer("weight"), _read_term(each.child("preference"))) for each in listed]

    def judge(name: str, node: Node) -> int:
        return sum(weight for weight, term in terms if term.matches(name, node))

    return judge, sum(1 + len(term) for _, term in terms)


def _selected(labels: Mapping[str, str]) -> tuple[Judge, int]:
    return lambda _, node: labels.items() <= node.labels.items(), len(labels)
