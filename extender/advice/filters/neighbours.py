"""The filters that look at other pods: affinity, anti-affinity and spreading."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from extender.advice.filters import nodes
from extender.advice.filters.census import Census, Count
from extender.advice.filters.specs import PodSpec
from extender.engine.nodes import Mask, Values, some
from extender.engine.plugins import Condition
from extender.pods.affinity import REQUIRED
from extender.pods.rules import Rule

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


def _per_domain(counts: Values, domains: Values) -> Values:
    """For each node, the sum over its domain. A node without the label is in none."""
    sums = np.bincount(domains, weights=counts).astype(np.int64)
    sums[0] = 0
    return sums[domains]


def affinity(spec: PodSpec, census: Census) -> Iterator[Condition]:
    listed = spec.wishes.child("affinity").child("podAffinity").children(REQUIRED)
    if terms := tuple(map(spec.term, listed)):
        counts = census.count(Count(terms, with_terminating=True))
        near = [_per_domain(counts, census.domains(term.key)) > 0 for term in terms]
        # The first of a set of pods that follow each other may go anywhere.
        first = not any(map(some, near)) and all(census.matches(term, spec) for term in terms)
        for term, has_them in zip(terms, near, strict=True):
            why = f"its pod affinity wants a pod with {term.selector} in the same {term.key}"
            yield Condition(
                census.domains(term.key) > 0 if first else has_them, AFFINITY.refusal(why)
            )
    for term in spec.repels:
        counts = census.count(Count((term,), with_terminating=True))
        why = f"its anti-affinity avoids a pod with {term.selector} in the same {term.key}"
        yield Condition(_per_domain(counts, census.domains(term.key)) == 0, AFFINITY.refusal(why))
    for term, holders in census.repelling.items():
        if census.matches(term, spec):
            counts = np.zeros(len(census.index), np.int64)
            counts[list(+holders)] = 1
            why = f"a pod in the same {term.key} has anti-affinity to {term.selector}"
            yield Condition(
                _per_domain(counts, census.domains(term.key)) == 0, AFFINITY.refusal(why)
            )


def spread(spec: PodSpec, census: Census) -> Iterator[Condition]:
    listed = spec.wishes.children("topologySpreadConstraints")
    hard = [each for each in listed if each.text("whenUnsatisfiable") != "ScheduleAnyway"]
    labelled = [census.domains(each.text("topologyKey")) > 0 for each in hard]
    for constraint, has_label in zip(hard, labelled, strict=True):
        term, skew = spec.term(constraint), constraint.integer("maxSkew")
        yield Condition(has_label, SPREAD.refusal(f"the node lacks the label {term.key}"))
        eligible: Mask = np.logical_and.reduce(labelled)
        if constraint.text("nodeAffinityPolicy") != "Ignore":
            eligible = eligible & nodes.selected(spec, census)
        if constraint.text("nodeTaintsPolicy") == "Honor":
            eligible = eligible & nodes.tolerated(spec, census)
        # Here an empty selector counts no pod.
        counted = eligible * bool(term.selector and term.selector.requirements)
        domains = census.domains(term.key)
        counts = _per_domain(
            census.count(Count((term,), with_terminating=False)) * counted, domains
        )
        enough = len(np.unique(domains[eligible])) >= max(constraint.integer("minDomains"), 1)
        fewest = counts[eligible].min() if enough else 0
        why = f"pods with {term.selector} would differ by more than {skew} across {term.key}"
        yield Condition(counts + census.matches(term, spec) - fewest <= skew, SPREAD.refusal(why))
