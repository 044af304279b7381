"""kube-scheduler's filters that look at other pods: affinity, anti-affinity and spreading."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from extender.engine.nodes import Mask, Values, some
from extender.engine.plugins import NodeFilter
from extender.engine.rules import Rule
from extender.pods.cluster.pod_counts import Cycle, PodCounts, per_domain
from extender.pods.cluster.terms import SpreadConstraint, Term

AFFINITY: Rule[Any] = Rule(
    "pod-affinity",
    "The node meets the pod's required pod affinity, and all pods' required anti-affinity",
    "a node with the right neighbours",
    "add a node or a zone, start the pods that it follows, or loosen the rule",
)
SPREAD: Rule[Any] = Rule(
    "spread",
    "The node keeps the pod's DoNotSchedule spread constraints",
    "room in the least used zone or node",
    "make room there, or raise maxSkew",
)


def affinity(cycle: Cycle) -> Iterator[NodeFilter]:
    """A nominated pod does not count here, since it may never come."""
    own = cycle.pod.spec.affinity_terms
    if not (terms := [each.term for each in own if each.required and not each.repels]):
        return
    counts = cycle.bound.matching(terms, with_terminating=True)
    near = [per_domain(counts, cycle.domains(term)) > 0 for term in terms]
    # The first of a set of pods that follow each other may go anywhere.
    first = not any(map(some, near)) and all(map(cycle.bound.matches_pod, terms))
    for term, has_them in zip(terms, near, strict=True):
        why = f"its pod affinity wants a pod with {_in_the_same(term)}"
        yield NodeFilter(cycle.domains(term) > 0 if first else has_them, AFFINITY.refusal(why))


def anti_affinity(cycle: Cycle) -> Iterator[NodeFilter]:
    for each in cycle.pod.spec.affinity_terms:
        if each.repels:
            domains = cycle.domains(each.term)
            bound = cycle.bound.matching([each.term], with_terminating=True)
            nominated = cycle.nominated.matching([each.term], with_terminating=True)
            why = f"its anti-affinity avoids a pod with {_in_the_same(each.term)}"
            near = per_domain(bound, domains) + nominated * (domains > 0)
            yield NodeFilter(near == 0, AFFINITY.refusal(why))
    for pods in (cycle.bound, cycle.nominated):
        for (term, _, _), counts in pods.terms_about_pod(repelling=True):
            domains = cycle.domains(term)
            near = per_domain(counts, domains) if pods is cycle.bound else counts * (domains > 0)
            why = f"a pod in the same {term.topology_key} has anti-affinity to {term.selector}"
            yield NodeFilter(near == 0, AFFINITY.refusal(why))


def spread(cycle: Cycle) -> Iterator[NodeFilter]:
    constraints = [each for each in cycle.pod.spec.spread if each.required]
    labelled = [cycle.domains(each.term) > 0 for each in constraints]
    has_all = np.logical_and.reduce(labelled)
    for constraint, has_label in zip(constraints, labelled, strict=True):
        term, skew, key = constraint.term, constraint.max_skew, constraint.term.topology_key
        yield NodeFilter(has_label, SPREAD.refusal(f"the node lacks the label {key}"))
        domains, eligible = cycle.domains(term), has_all & included(cycle, constraint)
        counts = per_domain(spread_counts(cycle.bound, term) * eligible, domains)
        fewest = _fewest_elsewhere(counts, domains, eligible, constraint.min_domains)
        counts += spread_counts(cycle.nominated, term) * eligible + cycle.bound.matches_pod(term)
        why = f"pods with {term.selector} would differ by more than {skew} across {key}"
        yield NodeFilter(counts - fewest <= skew, SPREAD.refusal(why))


def included(cycle: Cycle, constraint: SpreadConstraint) -> Mask:
    """The nodes whose pods the constraint counts, by its node inclusion policies."""
    spec, nodes = cycle.pod.spec, cycle.nodes
    mask = nodes.exists.values
    if constraint.honors_node_affinity:
        mask = nodes.selected(spec, cycle.work)
    return mask & nodes.tolerated(spec, cycle.work) if constraint.honors_taints else mask


def spread_counts(pods: PodCounts, term: Term) -> Values:
    """In spreading, an empty selector counts no pod, and terminating pods do not count."""
    if not (term.selector and term.selector.requirements):
        term = term._replace(selector=None)
    return pods.matching([term], with_terminating=False)


def _fewest_elsewhere(counts: Values, domains: Values, eligible: Mask, min_domains: int) -> Values:
    """For each node, the count of the emptiest eligible domain other than its own."""
    plenty = 2**40
    by_domain = np.full(int(domains.max()) + 2, plenty)
    by_domain[domains[eligible]] = counts[eligible]
    if np.count_nonzero(by_domain < plenty) < min_domains:
        return np.zeros_like(counts)
    emptiest = by_domain.argmin()
    fewest, by_domain[emptiest] = by_domain[emptiest], plenty
    elsewhere: Values = np.where(domains == emptiest, by_domain.min(), fewest)
    return elsewhere


def _in_the_same(term: Term) -> str:
    return f"{term.selector} in the same {term.topology_key}"
