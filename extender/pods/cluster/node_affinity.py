"""Node affinity as Kubernetes reads it. `text` is always a pod's `affinity`, as JSON."""

from dataclasses import dataclass

import orjson

from extender.kube.fields import Fields
from extender.kube.selectors import Requirement, read_requirement
from extender.pods.cluster.affinity import PREFERRED, REQUIRED
from extender.pods.cluster.nodes import Judge, Node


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
