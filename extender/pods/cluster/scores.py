"""kube-scheduler's default score plugins. Each gives 0-100 to the nodes at the positions `at`.

Left out are ImageLocality, and the default spreading of pods that have a Service but no ReplicaSet,
ReplicationController or StatefulSet. Kubernetes 1.32 and older also score a pod with no requests
for balance.
"""

import math

import numpy as np
from numpy.typing import NDArray

from extender.engine.nodes import Mask, Values
from extender.pods.cluster.node_infos import HOSTNAME, ZONE
from extender.pods.cluster.pod_counts import Cycle, per_domain
from extender.pods.cluster.pod_filters import included, spread_counts
from extender.pods.cluster.pod_table import SPREAD_BY_DEFAULT
from extender.pods.cluster.resources import SCORED
from extender.pods.cluster.terms import SpreadConstraint, Term

Positions = NDArray[np.intp]

MAX_SCORE = 100
POINTS_PER_GRADE = 10
"""What kube-scheduler makes of one step of our score, at the shipped weight of 1."""
MARGIN = 15
"""In kube-scheduler's points. A node is about as good as the best if it meets the pod's preferences
as well, and trails by no more than this in room and load: a pool that is a tenth smaller does."""
_SYSTEM_DEFAULTS = [
    SpreadConstraint(Term(None, frozenset(), None, key), max_skew, required=False)
    for key, max_skew in ((HOSTNAME, 3), (ZONE, 5))
]


def total(cycle: Cycle, among: Mask) -> Values:
    """The sum of the plugins' scores with their default weights, and 0 outside `among`."""
    scores, (at,) = np.zeros(len(among), np.int64), among.nonzero()
    if len(at):
        scores[at] = preferences(cycle, at) + load(cycle, at)
    return scores


def preferences(cycle: Cycle, at: Positions) -> Values:
    wishes = node_affinity(cycle, at) + pod_affinity(cycle, at) + spreading(cycle, at)
    return 3 * taint_toleration(cycle, at) + 2 * wishes


def load(cycle: Cycle, at: Positions) -> Values:
    return least_allocated(cycle, at) + balanced_allocation(cycle, at)


def taint_toleration(cycle: Cycle, at: Positions) -> Values:
    taints = cycle.nodes.untolerated_soft_taints(cycle.pod.spec, cycle.work)[at]
    return MAX_SCORE - _share_of_highest(taints)


def node_affinity(cycle: Cycle, at: Positions) -> Values | int:
    spec = cycle.pod.spec
    if not spec.node_affinity:
        return 0
    return _share_of_highest(cycle.nodes.preferred(spec, cycle.work)[at])


def pod_affinity(cycle: Cycle, at: Positions) -> Values | int:
    """By the pod's preferred terms, and by the terms of other pods that match it."""
    own = (
        (each, cycle.bound.matching([each.term], with_terminating=True))
        for each in cycle.pod.spec.affinity_terms
        if not each.required
    )
    sums: Values | int = 0
    for terms in (own, cycle.bound.terms_about_pod(repelling=False)):
        for each, counts in terms:
            sums = sums + each.weight * per_domain(counts, cycle.domains(each.term))[at]
    if isinstance(sums, int) or not (span := np.ptp(sums)):
        return 0
    scores: Values = (MAX_SCORE * ((sums - sums.min()) / span)).astype(np.int64)
    return scores


def spreading(cycle: Cycle, at: Positions) -> Values | int:
    """By the ScheduleAnyway constraints, or by the system defaults if the pod has no constraint."""
    own = cycle.pod.spec.spread
    by_default = not own and cycle.pod.owner_kind in SPREAD_BY_DEFAULT
    constraints = _SYSTEM_DEFAULTS if by_default else [each for each in own if not each.required]
    if not constraints:
        return 0
    # A node that lacks one of the labels gets no score, except under the system defaults.
    labelled = cycle.nodes.exists.values
    for each in () if by_default else constraints:
        labelled = labelled & (cycle.domains(each.term) > 0)
    scores, scored = np.zeros(len(at), np.int64), labelled[at]
    if not len(at := at[scored]):
        return 0
    siblings = cycle.bound.siblings() if by_default else None
    crowding = np.zeros(len(at))
    for each in constraints:
        domains = cycle.domains(each.term)
        counts = spread_counts(cycle.bound, each.term) if siblings is None else siblings
        domain_count = len(at)
        if each.term.topology_key != HOSTNAME:
            counts = per_domain(counts * (labelled & included(cycle, each)), domains)
            domain_count = int(np.count_nonzero(np.bincount(domains[at])))
        weighted = counts[at] * math.log(domain_count + 2) + (each.max_skew - 1)
        crowding += weighted * (domains[at] > 0)
    rounded = (crowding + 0.5).astype(np.int64)
    most, least = rounded.max(), rounded.min()
    scores[scored] = _percent(most + least - rounded, most) if most else MAX_SCORE
    return scores


def least_allocated(cycle: Cycle, at: Positions) -> Values:
    """The mean share of CPU and memory that would be left, of those that the node has."""
    shares, resources = np.zeros(len(at), np.int64), np.zeros(len(at), np.int64)
    for name, alias in SCORED.items():
        allocatable = cycle.nodes.allocatable(name)[at]
        used = cycle.bound.requested(alias)[at] + cycle.pod.spec.scored_requests.get(alias, 0)
        shares += _percent(np.maximum(allocatable - used, 0), np.maximum(allocatable, 1))
        resources += allocatable > 0
    return np.where(resources > 1, shares >> 1, shares)


def balanced_allocation(cycle: Cycle, at: Positions) -> Values | int:
    """How close the used shares of CPU and memory would be. Skipped if the pod requests neither."""
    requests = cycle.pod.spec.requests
    if requests.keys().isdisjoint(SCORED):
        return 0
    shares, has_both = [], np.ones(len(at), np.bool_)
    for name in SCORED:
        allocatable = cycle.nodes.allocatable(name)[at]
        used = cycle.bound.requested(name)[at] + requests.get(name, 0)
        shares.append(np.minimum(used / np.maximum(allocatable, 1), 1))
        has_both &= allocatable > 0
    deviation = np.abs(shares[0] - shares[1]) / 2 * has_both
    scores: Values = ((1 - deviation) * MAX_SCORE).astype(np.int64)
    return scores


def _percent(part: Values, whole: Values | int) -> Values:
    """Rounded down. NumPy divides floats several times faster than integers."""
    percent: Values = (part * float(MAX_SCORE) / whole).astype(np.int64)
    return percent


def _share_of_highest(values: Values) -> Values:
    highest = values.max()
    return _percent(values, highest) if highest > 0 else np.zeros_like(values)
