"""The parts of a pod's spec that speak of other pods: affinity terms and spread constraints."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from extender.kube.fields import Fields
from extender.kube.selectors import Requirement, Selector, read_selector
from extender.pods.cluster.affinity import PREFERRED, REQUIRED

REQUIRED_AFFINITY_WEIGHT = 1
"""kube-scheduler's default `hardPodAffinityWeight`."""


class Term(NamedTuple):
    """Which pods are counted, and which label of the nodes they are counted by."""

    selector: Selector | None
    """None matches no pod."""
    namespaces: frozenset[str]
    namespace_selector: Selector | None
    topology_key: str

    @property
    def size(self) -> int:
        """The work of one match."""
        return sum(each.size for each in (self.selector, self.namespace_selector) if each)

    def selects(self, labels: Mapping[str, str]) -> bool:
        """Whether a pod with these labels matches, if it is in one of the namespaces."""
        return bool(self.selector and self.selector.matches(labels))


class AffinityTerm(NamedTuple):
    term: Term
    weight: int
    """Negative for anti-affinity."""
    required: bool

    @property
    def repels(self) -> bool:
        """Whether it is required anti-affinity, the one kind that filters other pods too."""
        return self.required and self.weight < 0


class SpreadConstraint(NamedTuple):
    term: Term
    max_skew: int
    required: bool
    min_domains: int = 1
    honors_node_affinity: bool = True
    honors_taints: bool = False


def read_affinity_terms(
    affinity: Fields, namespace: str, labels: Mapping[str, str]
) -> Iterator[AffinityTerm]:
    for kind, sign in (("podAffinity", +1), ("podAntiAffinity", -1)):
        for each in affinity.child(kind).children(REQUIRED):
            term = _read_term(each, namespace, labels)
            yield AffinityTerm(term, sign * REQUIRED_AFFINITY_WEIGHT, required=True)
        for each in affinity.child(kind).children(PREFERRED):
            term = _read_term(each.child("podAffinityTerm"), namespace, labels)
            yield AffinityTerm(term, sign * each.integer("weight"), required=False)


def read_spread(constraint: Fields, namespace: str, labels: Mapping[str, str]) -> SpreadConstraint:
    return SpreadConstraint(
        _read_term(constraint, namespace, labels),
        max_skew=min(constraint.integer("maxSkew"), 2**31),
        required=constraint.text("whenUnsatisfiable") != "ScheduleAnyway",
        min_domains=max(constraint.integer("minDomains"), 1),
        honors_node_affinity=constraint.text("nodeAffinityPolicy") != "Ignore",
        honors_taints=constraint.text("nodeTaintsPolicy") == "Honor",
    )


def _read_term(term: Fields, namespace: str, labels: Mapping[str, str]) -> Term:
    selector = None
    if term.has("labelSelector"):
        by_own_labels = (
            Requirement(key, operator, frozenset([labels[key]]))
            for field, operator in (("matchLabelKeys", "In"), ("mismatchLabelKeys", "NotIn"))
            for key in term.texts(field)
            if key in labels
        )
        selector = Selector(
            read_selector(term.child("labelSelector")).requirements.union(by_own_labels)
        )
    namespaces = frozenset(term.texts("namespaces"))
    if term.has("namespaceSelector"):
        wider = read_selector(term.child("namespaceSelector"))
        return Term(selector, namespaces, wider, term.text("topologyKey"))
    return Term(selector, namespaces or frozenset([namespace]), None, term.text("topologyKey"))
